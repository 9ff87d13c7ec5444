"""From results and audits to a verdict. Nothing here runs a model."""
