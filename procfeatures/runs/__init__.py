"""Stored, lazy and streamed runs."""
