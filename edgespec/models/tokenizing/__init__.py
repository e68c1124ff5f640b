"""The parts of a `Tokenizer`. Transformers resolves a model's files once, and later starts do without it."""
