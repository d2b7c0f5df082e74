"""Running ranges of rows in parallel."""
