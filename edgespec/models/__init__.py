"""Finding, loading and running models, and caches that roll back."""

from edgespec.models.deferred_imports import defer_package

defer_package("mlx_lm")  # whose `__init__` imports Transformers
defer_package("mlx_lm.tuner")  # and this one's, the trainer
