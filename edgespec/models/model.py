"""A loaded model: its weights, its tokenizer and the fastest way to run it here."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from edgespec import limits
from edgespec.errors import InputError, ModelError, loading
from edgespec.models import memory
from edgespec.models.backends import Backend, current_backend
from edgespec.models.calibration import calibration_tokens
from edgespec.models.control import ControlVector, read_directions, steer
from edgespec.models.exactness import exact_runner
from edgespec.models.exactness.finding import Finding
from edgespec.models.host import mlx_random_kept
from edgespec.models.loading import quantizing
from edgespec.models.loading.files import generation_config, weight_files
from edgespec.models.loading.gguf.folder import describe
from edgespec.models.loading.hashes import content_hash
from edgespec.models.loading.hub import fetch, read_config, with_text_config
from edgespec.models.loading.kinds import require_kind
from edgespec.models.loading.progress import Progress, Report
from edgespec.models.loading.recognising import KindName
from edgespec.models.loading.sizes import loaded_bytes
from edgespec.models.loading.weights import ADAPTER_FILES, WeightsLoader, open_weights
from edgespec.models.machine import MOST_WEIGHTS_SHARE, gpu_working_set, total_memory, usable_memory
from edgespec.models.patches.configs import corrections, ignored_window
from edgespec.models.patches.embedded import reads_pictures_whole
from edgespec.models.patches.mends import needed_mend
from edgespec.models.patches.rope import ignored_rope_keys, short_context, use_short_factors
from edgespec.models.patches.stage import WHOLE, Stage
from edgespec.models.patches.taps import Trunk
from edgespec.models.protocols import Runner, Split, prompt_step
from edgespec.models.runners.choosing import fastest_runner, is_always_exact, module_arrays, prepared
from edgespec.models.tokenizer import Tokenizer, same_tokenizer
from edgespec.models.vision.vision import Vision, tower_bytes
from edgespec.notices import notice

REMEDY = "Check that mlx-lm supports it as given."
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")


@dataclass(eq=False)
class ModelFiles:
    """What is known of a model before its weights are read."""

    name: str
    bits: int | None  # as asked for
    folder: Path
    config: dict[str, Any]  # with any text_config merged in
    module: nn.Module
    tokenizer: Tokenizer
    width: int  # of the logits, which may be padded past the tokenizer's ids
    nbytes: int  # of its weights, with a vision tower's whether that is loaded yet or not

    @property
    def vocabulary(self) -> int:
        """Ids from this one on are never drawn."""
        return min(self.width, self.tokenizer.size)

    @cached_property
    def whole_bytes(self) -> int:
        """Of its weights on all the machines, against which a drafter's size is judged."""
        return self.nbytes

    @property
    def depth(self) -> int:
        return len(self.module.layers)

    @cached_property
    def hidden_size(self) -> int:
        return self.embed(mx.array([0])).shape[-1]

    @cached_property
    def default_system(self) -> str:
        """The system prompt of a conversation that has none, as Ollama keeps one for some models."""
        system = generation_config(self.folder).get("system_prompt")
        return system if isinstance(system, str) else ""

    def embed(self, ids: mx.array) -> mx.array:
        """Rows of the embedding table, without any scale that the model applies."""
        return self._embedding(ids)

    @cached_property
    def _embedding(self) -> Any:
        return Trunk(self.module).embedding


@dataclass(kw_only=True, eq=False)
class Model(ModelFiles):
    kv_bits: int | None  # these three as they were asked for
    adapter: str | None
    control_vectors: tuple[ControlVector, ...] = ()
    vision: Vision | None = None  # None if it cannot see
    runner: Runner
    backend: Backend
    exact: bool  # a row's logits are the same whatever other rows share its pass
    finding: Finding | None  # the methods that make it so, unless the native kernels do
    trimmable: bool  # its cache can go back to any length
    numerics: tuple[object, ...]  # all that is fixed at loading and changes the numbers in its caches
    max_context: int  # the most tokens in a sequence, as its config and its RoPE allow
    long_context: int | None = None  # as asked for, if that chose LongRoPE's long factors
    context_length: int  # the most that are allowed here, which the engine lowers to what fits
    split: Split | None = None  # unless this process has all the layers

    @property
    def identity(self) -> str:
        """Two models with the same one fill their caches with the same numbers."""
        return hashlib.sha256(repr((self.numerics, self.backend.instruction_set)).encode()).hexdigest()

    @property
    def origin(self) -> dict[str, Any]:
        """What a saved chat records, so that it can be carried on with the same model."""
        return {"model": self.name, "bits": self.bits, "adapter": self.adapter, "control_vectors": self.control_vectors}

    @cached_property
    def whole_bytes(self) -> int:
        return loaded_bytes(self.folder, self.bits) if self.split else self.nbytes

    @property
    def prompt_step(self) -> int:
        return prompt_step(pinned=self.pinned_chunks)

    @property
    def pinned_chunks(self) -> bool:
        """Whether a prompt's chunks must end at multiples of `prompt_step`, since their rounding depends on that."""
        return self.finding is not None

    def head(self, hidden: mx.array) -> mx.array:
        """Logits, without any cap that the model applies."""
        return self._embedding.as_linear(hidden) if self._head is None else self._head(hidden)

    @cached_property
    def _head(self) -> Any:
        return next((part["lm_head"] for part in self.module.modules() if "lm_head" in part), None)


@mlx_random_kept()
def load_model(
    name: str,
    *,
    bits: int | None = None,
    kv_bits: int | None = None,
    adapter: str | None = None,
    exact: bool | None = False,
    context: int | None = None,
    control_vectors: tuple[ControlVector, ...] = (),
    target: Model | None = None,
    kind: KindName = "model",
    stage: Stage = WHOLE,
    progress: Report,
) -> Model:
    """With `exact` None, rows are exact if that costs little here.

    A draft model has no use for them. It shares the tokenizer of its `target` if it has the same one.
    `context` is the one that the user asked for, which only LongRoPE needs to know of before the engine does.
    """
    backend = current_backend()
    tuning = adapter_folder(adapter)
    vectors = [(vector.path, read_directions(vector)) for vector in control_vectors]
    beside = memory.weight_bytes()  # a draft model's target is among them, since its session is open by now
    folder = folder_with_weights(name, kind, progress)
    needed = stage.nbytes or loaded_bytes(folder, bits)
    require_fit(name, needed, beside, could_split=kind == "model" and not (target or stage.layers))
    if beside + needed > 0.9 * (gpu_working_set() or math.inf):
        notice(
            f"{name} needs more memory than the GPU can keep resident with room to spare, so it may be slow or fail."
        )
    memory.make_room(usable_memory(), lambda: needed)
    gguf = describe(folder)

    def report(step: Any, done: int, total: int) -> None:
        progress(Progress(stage=step, model=name, done=done, total=total))

    with loading(name, REMEDY):
        fingerprint = fingerprint_of(name, folder, progress)
        loader = WeightsLoader(
            folder, bits=bits, adapter=tuning, fingerprint=fingerprint, packed=backend.native, stage=stage
        )
        tokenizer = target.tokenizer if target and same_tokenizer(folder, target.folder) else Tokenizer(folder)
        calibration = partial(calibration_tokens, tokenizer, context_length(with_text_config(read_config(folder))))
        module, config = loader.load(report, calibration)
        for sentence in gguf.notices(name) if gguf and not target else ():
            notice(sentence)
        tuned = tuning and adapter_hash(tuning)
        corrected = _corrections(folder, module, config)
        max_context, short = held_context(with_text_config(config), context), short_context(config)
        if short and max_context <= short:
            use_short_factors(module, config)
            corrected.append(("rope_factors", "short"))
        rounding = (bits or gguf) and (
            quantizing.VERSION,
            stage.gather(quantizing.calibration_digest(module, bits))[-1],
        )
        weights = (fingerprint, bits, rounding, kv_bits, tuned, *corrected)
        directions = steer(module, name, vectors)
        layout = prepared(name, module, backend, kv_bits)
        runner, width = fastest_runner(name, layout, directions, stage)
        always_exact = stage.everywhere(is_always_exact(runner, layout))
        finding, config = None, with_text_config(config)
        if kind == "model":
            _say_context(name, config, max_context if target else context)  # a draft model takes no --context
        if not always_exact:
            step = partial(report, "check")
            found = exact_runner(
                name, layout, wanted=exact, weights=weights, context=max_context, step=step, stage=stage
            )
            runner, finding = found or (runner, None)
        runner.new_cache().bytes_for(1)  # the first price measures the stores
    mx.clear_cache()
    tower = tower_bytes(folder, read_config(folder))
    steering = directions is not None and hashlib.sha256(directions.tobytes()).hexdigest()
    pixels = tower and content_hash(folder.glob("*processor_config.json"))
    vision = Vision(name, folder, tokenizer, backend, whole=reads_pictures_whole(module), nbytes=tower)
    return Model(
        name=name,
        bits=bits,
        kv_bits=kv_bits,
        adapter=adapter,
        control_vectors=control_vectors,
        folder=folder,
        config=config,
        module=module,
        tokenizer=tokenizer,
        vision=vision if tower else None,
        runner=runner,
        backend=backend,
        exact=always_exact or finding is not None,
        finding=finding,
        trimmable=runner.new_cache().trimmable,
        numerics=(weights, steering, pixels, backend.numerics, type(runner).__name__, finding and finding.numerics),
        width=width,
        nbytes=tower * stage.is_first + sum(array.nbytes for array in module_arrays(module)),
        max_context=max_context,
        long_context=context if short and max_context > short else None,
        context_length=max_context,
    )


def _say_context(name: str, config: dict[str, Any], wanted: int | None) -> None:
    """Say why a model's context is shorter than its config declares."""
    most, held = context_length(config), held_context(config, wanted)
    if held < most and not wanted:
        notice(
            f"The context of {name} is {held:,} tokens. With a larger --context, up to {most:,}, it uses LongRoPE's "
            "long factors, which suit short texts less."
        )
    elif held == most < _declared_length(config):
        notice(f"The context of {name} is {most:,} tokens, since mlx-lm does not apply its sliding window.")


def _corrections(folder: Path, module: nn.Module, config: dict[str, Any]) -> list[tuple[str, object]]:
    """All that makes the numbers differ from mlx-lm's, so that a cache which was saved without it is rebuilt."""
    mend = {"mend": name} if (name := needed_mend(module)) else {}
    return sorted((corrections(read_config(folder), module) | ignored_rope_keys(config) | mend).items())


def open_model(name: str, folder: Path, bits: int | None, adapter: str | None = None) -> ModelFiles:
    """Take the steps of `load_model` that follow `check_model` and read no weights."""
    with loading(name, REMEDY):
        module, config = open_weights(folder, bits, adapter_folder(adapter))
        tokenizer, config = Tokenizer(folder), with_text_config(config)
    width = config.get("vocab_size") or tokenizer.size
    return ModelFiles(name, bits, folder, config, module, tokenizer, width, loaded_bytes(folder, bits))


def check_model(name: str, *, bits: int | None, beside: int, progress: Report, kind: KindName = "model") -> Path:
    """The folder of a model whose weights fit in memory beside `beside` bytes of others. It is not loaded."""
    folder = folder_with_weights(name, kind, progress)
    require_fit(name, loaded_bytes(folder, bits), beside, could_split=kind == "model" and not beside)
    return folder


def folder_with_weights(name: str, kind: KindName, progress: Report) -> Path:
    folder = fetch(name, progress, pickled=False)
    read_config(folder)  # which refuses a folder that holds no model
    require_kind(name, folder, kind)
    if not weight_files(folder):
        raise ModelError(f"{folder} has no model*.safetensors. Convert the model with mlx_lm.convert.")
    return folder


def fingerprint_of(name: str, folder: Path, progress: Report) -> str:
    """Names the content of a model's weights and config."""

    def report(done: int, total: int) -> None:
        progress(Progress(stage="hash", model=name, done=done, total=total))

    return content_hash([folder / "config.json", *weight_files(folder)], report)


def require_fit(name: str, needed: int, beside: int, *, could_split: bool = False) -> None:
    """Refuse weights that are too big for this machine. Caches are not counted, since they give way."""
    if beside + needed > MOST_WEIGHTS_SHARE * total_memory():
        others = f" beside the {beside / 1e9:.1f} GB already loaded" if beside >= 1e8 else ""
        splitting = " With --distributed, several machines can share it." if could_split else ""
        raise ModelError(
            f"{name} needs {needed / 1e9:.1f} GB for its weights{others}, and this machine has "
            f"{total_memory() / 1e9:.1f} GB. Choose a smaller model, or fewer bits.{splitting}"
        )


def check_bits(label: str, value: object) -> None:
    *others, last = (4, 8) if label == "kv_bits" else limits.WEIGHT_BITS
    if value not in (None, *others, last):
        raise InputError(f"{label} must be {', '.join(map(str, others))} or {last}, not {value!r}.")


def context_length(config: dict[str, Any]) -> int:
    """The most tokens that a config allows in a sequence."""
    return min(_declared_length(config), ignored_window(config) or limits.SEQUENCE_TOKENS)


def held_context(config: dict[str, Any], wanted: int | None) -> int:
    """The same, for a model that is loaded with a `wanted` context.

    Transformers changes to LongRoPE's long factors when a text outgrows the short ones, and reads it all again. A KV
    cache that is shared and saved needs one set, so the long ones are used only if a longer context is wanted.
    """
    most, short = context_length(config), short_context(config)
    return min(short, most) if short and (wanted or short) <= short else most


def _declared_length(config: dict[str, Any]) -> int:
    declared = [config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int)]
    length = declared[0] if declared and declared[0] > 0 else limits.SEQUENCE_TOKENS
    # Qwen's way to a longer context is to add YaRN to the config, and leave the declared length as it was.
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and "yarn" in (rope.get("type"), rope.get("rope_type")):
        length = max(length, int(rope.get("factor", 1) * rope.get("original_max_position_embeddings", 0)))
    return min(length, limits.SEQUENCE_TOKENS)


def adapter_folder(adapter: str | None) -> Path | None:
    if adapter is None:
        return None
    folder = Path(adapter).expanduser()
    for name in ADAPTER_FILES:
        if not (folder / name).is_file():
            raise ModelError(f"{adapter} is not an adapter from mlx-lm: it has no {name}.")
    return folder


def adapter_hash(folder: Path) -> str:
    return content_hash(folder.glob("adapter*"))
