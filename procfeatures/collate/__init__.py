"""Rows to a batch, as models expect it."""
