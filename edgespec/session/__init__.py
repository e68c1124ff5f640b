"""Sequences of token ids and the one loop that extends them."""
