"""Grammars that hold a reply to its choice of tool, and a call to its schema."""
