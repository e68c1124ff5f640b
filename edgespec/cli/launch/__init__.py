"""`edgespec launch`: a coding agent against a local model."""
