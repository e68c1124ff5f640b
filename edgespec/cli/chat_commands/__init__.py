"""The terminal chat's slash commands. Each is a function in a `COMMANDS`, and its docstring is its help."""
