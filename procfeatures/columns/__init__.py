"""What a column is, and how it lies in Arrow."""
