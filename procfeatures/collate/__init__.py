"""Turns rows into batches, in the form that models expect."""
