"""What the ranks compare before they load anything."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import edgespec
from edgespec.errors import ModelError
from edgespec.mlx_kernels.backend import MLX_VERSION
from edgespec.models.backends import current_backend, mlx_lm_version
from edgespec.models.control import read_directions
from edgespec.models.loading.progress import Report
from edgespec.models.model import adapter_folder, adapter_hash, fingerprint_of
from edgespec.models.split.ring import Ring

Facts = dict[str, object]  # by the words that an error uses for each

_HASH_DIGITS = 12


def software() -> Facts:
    versions: Facts = {"edgespec": edgespec.__version__, "MLX": MLX_VERSION, "mlx-lm": mlx_lm_version}
    return versions | {"the back end": current_backend().name}


def model_facts(name: str, folder: Path, options: Mapping[str, Any], progress: Report) -> Facts:
    """Files are compared by their content, so each machine may keep them where it likes."""
    adapter = adapter_folder(options["adapter"])
    directions = [sorted(read_directions(vector).items()) for vector in options["control_vectors"]]
    steering = repr([[(layer, row.tobytes()) for layer, row in each] for each in directions]).encode()
    return {
        "the model files": fingerprint_of(name, folder, progress)[:_HASH_DIGITS],
        "the adapter": adapter and adapter_hash(adapter)[:_HASH_DIGITS],
        "the control vectors": hashlib.sha256(steering).hexdigest()[:_HASH_DIGITS] if directions else None,
        **{key: options[key] for key in ("bits", "kv_bits", "exact", "context")},
    }


def require_same(ring: Ring, facts: Facts, remedy: str) -> None:
    """Only rank 0 raises, so that a mismatch is said once."""
    first, *others = ring.gather(facts)
    for rank, theirs in enumerate(others if ring.rank == 0 else (), 1):
        if key := next((key for key in first if theirs.get(key) != first[key]), None):
            found, wanted = (_shown(each.get(key)) for each in (theirs, first))
            raise ModelError(f"Rank {rank} has {key} {found}, and rank 0 has {wanted}. {remedy}")


def unlike_ranks(numerics: Sequence[object]) -> str | None:
    """The notice for ranks whose chip, system or MLX settings are not rank 0's. They may round otherwise."""
    ranks = [str(rank) for rank, own in enumerate(numerics) if own != numerics[0]]
    if not ranks:
        return None
    subject = f"Ranks {', '.join(ranks)} differ" if len(ranks) > 1 else f"Rank {ranks[0]} differs"
    return f"{subject} from rank 0 in chip, system or MLX settings, so answers may differ from one machine's."


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)
