"""Stored, lazy, streamed, augmented and packed runs."""
