"""Finding, loading and running models, and caches that roll back."""

import sys

from edgespec.models.host import MlxLmImport

if "mlx_lm" not in sys.modules:
    sys.meta_path.insert(0, MlxLmImport())
