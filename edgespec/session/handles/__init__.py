"""Handles on the sequences that a caller keeps between replies, and what is built on them."""
