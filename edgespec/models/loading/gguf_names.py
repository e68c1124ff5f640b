"""What the names of GGUF files say: which are models, which are parts of one, and what tag each goes by."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from edgespec.errors import ModelError
from edgespec.models.loading.gguf.header import parts_of

LATEST = ":latest"  # the tag that Ollama and its clients add to a name that has none

Parts = tuple[str, ...]  # the paths of one model's files, in order

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z\d])(UD-)?([IT]?Q\d(_[a-z\d]{1,3})*|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z\d])", re.IGNORECASE
)
# Projectors, and drafters as llama.cpp names them. A whole model with an MTP head has "MTP" in capitals.
_SIDE_FILE = re.compile(r"(?i:mmproj)|(mtp|dflash|dspark|eagle3)-")
# For a name without a tag, best first.
_PREFERRED = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K", "Q4_0", "Q4_1", "MXFP4", "MXFP4_MOE"),
    *("Q5_K_M", "Q5_K_S", "Q8_0", "Q6_K", "IQ4_XS", "BF16", "F16", "FP16"),
)


def has_gguf_suffix(path: str) -> bool:
    return path.lower().endswith(".gguf")


def is_model_file(path: str) -> bool:
    name = Path(path).name
    is_importance_matrix = "imatrix" in name.lower() and not quantization_in(name)
    return has_gguf_suffix(name) and not (name.startswith(".") or is_importance_matrix or _SIDE_FILE.search(name))


def quantization_in(path: str) -> str:
    """Such as Q4_K_M or UD-Q4_K_XL. Empty if the path names none."""
    found = [match[0].upper() for match in _QUANTIZATION.finditer(path)]
    return found[-1] if found else ""


def stem_of(path: str) -> str:
    """Without the suffix and the number of the part."""
    return _ENDING.sub("", path)


def model_in(name: str) -> str:
    """The last name of a Hub id or a path, without a tag, a suffix or a quantization."""
    return _QUANTIZATION.sub("gguf", stem_of(Path(name).name.partition(":")[0]))


def tagged_models(paths: Iterable[str]) -> dict[str, Parts]:
    """The models among a repository's files. A tag is the quantization, or the file's name if that tells too little."""
    present = set(filter(is_model_file, paths))
    forms: dict[str, list[Parts]] = {}  # a model may be there both whole and split
    for parts in sorted({tuple(map(str, parts_of(Path(path)))) for path in present}):
        forms.setdefault(stem_of(parts[0]), []).append(parts)
    counts = Counter(map(quantization_in, forms))
    models = {}
    for stem, found in forms.items():
        quantization = quantization_in(stem)
        tag = quantization if quantization and counts[quantization] == 1 else re.sub("[/:]", "-", stem)
        models[tag] = min(found, key=lambda parts: (not present.issuperset(parts), len(parts)))
    return models


def matching_tag(repository: str, models: Mapping[str, Parts], wanted: str) -> str | None:
    """The tag of the model that is wanted, by its tag or its file's name. With none wanted, the usual choice."""
    if not wanted:
        return _usual_tag(repository, models)
    wanted = stem_of(wanted).upper()
    stems = {tag: stem_of(parts[0]).upper() for tag, parts in models.items()}
    for found in (
        [tag for tag in models if tag.upper() == wanted],
        [tag for tag, stem in stems.items() if wanted in (stem, Path(stem).name, quantization_in(stem))],
        # Unsloth makes its XL mixes only with the prefix. With another type, the prefix marks a second file.
        [tag for tag, stem in stems.items() if quantization_in(stem) == f"UD-{wanted}" and wanted.endswith("_XL")],
    ):
        if found:
            return _only(repository, found)
    return None


def _usual_tag(repository: str, models: Mapping[str, Parts]) -> str | None:
    for quantization in (prefix + each for each in _PREFERRED for prefix in ("", "UD-")):
        if tag := matching_tag(repository, models, quantization):
            return tag
    return _only(repository, models) if models else None


def _only(repository: str, tags: Collection[str]) -> str:
    first, *others = sorted(tags)
    if others:
        raise ModelError(f"{repository} has {', '.join([first, *others])}. Name one, as in {repository}:{first}.")
    return first
