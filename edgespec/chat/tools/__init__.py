"""Tools: their definitions, the formats of calls and how those are read, and running Python functions."""
