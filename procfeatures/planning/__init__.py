"""Processes a few rows first, to infer the output features and the size of the job."""
