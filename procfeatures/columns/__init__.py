"""Columns: their shapes, dtypes and roles, and how they are laid out in Arrow."""
