"""Sequences that a caller keeps between replies and advances itself, and what is built on them."""
