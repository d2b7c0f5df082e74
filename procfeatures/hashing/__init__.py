"""Telling whether two values are the same, within a process and across processes."""
