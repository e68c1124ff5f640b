"""`edgespec doctor --report`: one model's figures on this machine, to be pasted into an issue."""

import re
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from edgespec.chat.session import Session
from edgespec.cli import terminal
from edgespec.cli.bench_prompts import PROMPTS
from edgespec.models.calibration import calibration_tokens
from edgespec.models.exactness.checks import pass_seconds
from edgespec.models.exactness.finding import findings
from edgespec.models.host import harmless_imports
from edgespec.models.loading.files import weight_files
from edgespec.models.loading.gguf.folder import describe
from edgespec.models.loading.hashes import content_hash
from edgespec.models.loading.presets import target_and_bits
from edgespec.models.loading.progress import Report
from edgespec.models.loading.quantizing import Calibration, quantize
from edgespec.models.loading.weights import WeightsLoader, open_weights
from edgespec.models.model import check_bits, load_model

_ROWS = (1, 2, 4, 8, 16)
_GPU_TOKENS, _CPU_TOKENS = 96, 8  # of each timed reply; on a CPU, mlx-lm takes up to seconds for one
_PATH = re.compile(r"(?<![\w/])/[^\s/]+/[^,;:)\n]*")


def measure(
    given: str | None, bits: int | None, context: int | None, exact: bool | None, progress: Report
) -> dict[str, Any]:
    name, bits = target_and_bits(given, bits)
    tokens = _GPU_TOKENS if mx.default_device() == mx.gpu else _CPU_TOKENS
    check_bits("bits", bits)
    model = load_model(name, bits=bits, exact=exact, context=context, progress=progress)
    folder, finding = model.folder, model.finding or next((each for each in findings() if each.model == name), None)
    calibration = partial(calibration_tokens, model.tokenizer, model.max_context)
    terminal.status("Timing passes")
    figures = {
        "name": "a local folder" if Path(name).is_absolute() else name,
        "family": model.config["model_type"],
        "bits": bits or (model.config.get("quantization") or {}).get("bits"),
        "exact": model.exact,
        "check": finding and {key: value for key, value in asdict(finding).items() if key != "model"},
        "pass_seconds": {
            rows: seconds for rows, (seconds,) in zip(_ROWS, pass_seconds([model.runner], _ROWS), strict=True)
        },
        "tokens": tokens,
    }
    with Session(model, context=context) as session:
        del model  # so that closing the session makes room for mlx-lm's copy
        session.set_draft("auto", progress=progress)
        terminal.status("Timing replies")
        figures |= _our_speed(session, tokens)
        prompt = session.encode(PROMPTS["code"])
    terminal.status("Timing mlx-lm")
    return figures | {"mlx_lm_tps": _mlx_lm_speed(folder, bits, calibration, prompt, tokens)}


def facts(model: dict[str, Any]) -> list[tuple[str, str]]:
    """The lines that show what `measure` returned."""
    check, seconds = model["check"] or {}, model["pass_seconds"]
    precision = f"{model['bits']} bits" if model["bits"] else "float"
    lines = [
        ("model", f"{model['name']} ({model['family']}, {precision})"),
        (
            "its rows are exact",
            "yes" if model["exact"] else f"no: {check['problem']}" if check.get("problem") else "no",
        ),
    ]
    if check.get("ratios"):
        lines.append(("exact over fast, 1 and 8 rows", ", ".join(f"{ratio:.2f}" for ratio in check["ratios"])))
    lines += check.get("methods", {}).items()
    lines += [(f"pass of {rows}", f"{each * 1000:.1f} ms ({each / seconds[1]:.2f}x)") for rows, each in seconds.items()]
    speeds = {"mlx-lm": "mlx_lm_tps", "plain": "plain_tps", f"with {', '.join(model['drafters'])}": "speculative_tps"}
    for label, key in speeds.items():
        lines.append((label, f"{model[key]:.1f} tokens/s ({model[key] / model['mlx_lm_tps']:.2f}x)"))
    return [*lines, (f"same {model['tokens']} tokens", "yes" if model["identical"] else "no")]


def without_paths(value: Any) -> Any:
    """A compiler's or a driver's error can name the user's folders."""
    if isinstance(value, dict):
        return {key: without_paths(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_paths(each) for each in value]
    return _PATH.sub("PATH", value) if isinstance(value, str) else value


def _our_speed(session: Session, tokens: int) -> dict[str, Any]:
    for run in ("warm-up", "timed"):  # the first compiles the kernels, and shows the pacer their costs
        with session.chat() as chat:
            chat.scope = run  # or n-grams would draft the second reply from the first
            chat.send(PROMPTS["code"], max_tokens=tokens, min_tokens=tokens)
            comparison = chat.compare()
    return {
        "drafters": list(session.drafters),
        "plain_tps": comparison.plain.stats.decode_tps,
        "speculative_tps": comparison.drafted.stats.decode_tps,
        "identical": comparison.identical,
    }


def _mlx_lm_speed(folder: Path, bits: int | None, calibration: Calibration, prompt: list[int], tokens: int) -> float:
    """mlx-lm's own loop and layers, on weights of the same sizes. Unlike its `generate`, this wires no memory."""
    with harmless_imports():
        from mlx_lm.generate import generate_step

    if describe(folder):  # mlx-lm cannot read a GGUF
        fingerprint = content_hash([folder / "config.json", *weight_files(folder)])
        loader = WeightsLoader(folder, bits=bits, adapter=None, fingerprint=fingerprint)
        module, _ = loader.load(lambda *_: None, calibration)
    else:  # calibrating changes no speed, so it is left out
        module, _ = open_weights(folder, bits, None)
        if bits:
            quantize(module, bits)
        mx.eval(module.parameters())
    times = [time.perf_counter() for _ in generate_step(mx.array(prompt), module, max_tokens=tokens)]
    warm = times[len(times) // 4 :]
    return (len(warm) - 1) / (warm[-1] - warm[0])
