"""Conversations: their formats, chat templates and loss masks."""
