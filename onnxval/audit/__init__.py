"""Judging one side on one sample against the oracle: every region is Right, Wrong or Unknown."""
