"""Finding, loading and running models, and caches that roll back."""
