"""Looking at a few rows first."""
