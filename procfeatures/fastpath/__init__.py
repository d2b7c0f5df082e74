"""Fast paths: faster ways to compute exactly what a processor would return."""
