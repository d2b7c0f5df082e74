"""Columns to the processor's arguments."""
