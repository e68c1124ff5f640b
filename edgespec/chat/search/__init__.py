"""Finding the passages of long files that match a question, by words and by meaning."""
