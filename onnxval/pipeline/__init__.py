"""A comparison from top to bottom: sides, runs, audits, summary, experiments, report."""
