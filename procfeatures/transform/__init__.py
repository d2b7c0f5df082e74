"""Source rows to checked tables."""
