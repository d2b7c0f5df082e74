"""The cache on disk: its keys, entries, shards and locks, and reusing and pruning its results."""
