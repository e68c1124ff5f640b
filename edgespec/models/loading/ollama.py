"""The models that Ollama holds: a manifest for each name and tag, whose layers are files named by their hashes."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgespec.errors import ModelError
from edgespec.models.loading.gguf_names import LATEST

SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # of its installer's service, on Linux

_HOST, _NAMESPACE = "registry.ollama.ai/", "library/"  # which `ollama list` leaves out
_LAYER = "application/vnd.ollama.image."
_NAME = re.compile(r"\w[\w.:-]*(/\w[\w.-]*){2}:\w[\w.-]*", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MOST_TEXT = 2**20  # bytes, of a manifest or of any layer that holds no weights


@dataclass(frozen=True)
class Manifest:
    """`layers` has the files of each kind, such as "model" or "params", and of the "config"."""

    name: str
    layers: dict[str, list[Path]]

    def text(self, kind: str) -> str:
        """Of the last layer of a kind, which is the one that Ollama uses. Empty if there is none."""
        try:
            return _read(self.layers[kind][-1]).decode() if kind in self.layers else ""
        except (OSError, ValueError) as error:
            raise _damaged(self.name, f"its {kind} cannot be read") from error

    def values(self, kind: str) -> dict[str, Any]:
        """Of a layer that holds a JSON object."""
        text = self.text(kind)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(values := json.loads(text or "{}") or {}, dict):
                return values
        raise _damaged(self.name, f"its {kind} cannot be read")

    def model_file(self) -> Path:
        """The GGUF. Raises if there is none, or if it is not the model by itself."""
        files = self.layers.get("model", [])
        if "adapter" in self.layers:
            raise ModelError(
                f"Ollama applies an adapter to {self.name}, and edgespec cannot, so its answers would be wrong. "
                "Merge the two with llama.cpp's llama-export-lora, and load that file."
            )
        if not files and self.values("config").get("remote_host"):
            raise ModelError(f"{self.name} runs in Ollama's cloud, and has no weights here. Choose another model.")
        if len(files) != 1:
            raise ModelError(f"Ollama does not hold {self.name} as one GGUF file. Get the model from the Hub.")
        if not os.access(files[0], os.R_OK):
            raise _damaged(self.name, "its weights are missing, or may not be read")
        return files[0]


def manifest_paths() -> dict[str, Path]:
    """By the names that `ollama list` shows."""
    found: dict[str, Path] = {}
    for root in _roots():
        with contextlib.suppress(OSError):
            for path in sorted((root / "manifests").glob("*/*/*/*")):
                host, namespace, model, tag = path.parts[-4:]
                if _NAME.fullmatch(name := f"{host}/{namespace}/{model}:{tag}"):
                    found.setdefault(_shortest(name), path)
    return found


def held_name(name: str) -> str | None:
    """Ollama's own name for a model that it holds, given in any case, with or without its host and `:latest`."""
    wanted = _shortest(name.lower()) + ("" if ":" in name.rpartition("/")[2] else LATEST)
    names = manifest_paths()
    return name if name in names else next((each for each in names if each.lower() == wanted), None)


def read_manifest(name: str, path: Path) -> Manifest:
    layers: dict[str, list[Path]] = {}
    try:
        content = json.loads(_read(path))
        digests = [(layer["mediaType"].removeprefix(_LAYER), layer["digest"]) for layer in content["layers"] or ()]
        if config := (content.get("config") or {}).get("digest"):
            digests.append(("config", config))
        for kind, digest in digests:
            layers.setdefault(kind, []).append(path.parents[4] / "blobs" / _blob_name(digest))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(name, "its manifest cannot be read") from error
    return Manifest(name, layers)


def _roots() -> list[Path]:
    """A server may run with another environment than this process, so the usual places count too."""
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    usual = [Path.home() / ".ollama" / "models", SERVICE_FOLDER]
    return [Path(os.path.expanduser(chosen)).absolute(), *usual] if chosen else usual  # noqa: PTH111 (Path's may raise)


def _shortest(name: str) -> str:
    return name.removeprefix(_HOST).removeprefix(_NAMESPACE)


def _blob_name(digest: str) -> str:
    """Only a hash is taken, so that no manifest leads out of the folder of blobs."""
    if not (found := _DIGEST.fullmatch(digest)):
        raise ValueError(digest)
    return f"sha256-{found[1]}"


def _read(file: Path) -> bytes:
    if not file.is_file() or file.stat().st_size > _MOST_TEXT:
        raise ValueError(file)
    return file.read_bytes()


def _damaged(name: str, cause: str) -> ModelError:
    return ModelError(f"Ollama's copy of {name} cannot be used: {cause}. Get it again with: ollama pull {name}")
