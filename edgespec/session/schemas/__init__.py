"""A JSON Schema that llguidance refuses: the part that it can enforce, and a check of the rest."""
