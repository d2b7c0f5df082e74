"""Labels for parts of an input: boxes, masks and word labels."""
