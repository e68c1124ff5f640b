"""Conversations as files: import, export and JSON."""
