"""Drafters: one protocol, one module per kind."""
