"""Shards and the cache on disk."""
