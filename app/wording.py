"""Figures and names as the window spells them."""

from pathlib import Path

_SOURCES = {
    "target": "Target model",
    "model": "Draft model",
    "ngram": "N-grams",
    "forced": "Forced by the format",
    "mtp": "MTP",
    "assistant": "Assistant",
    "eagle3": "EAGLE-3",
    "dflash": "DFlash",
    "dflash2": "DFlash2",
    "dspark": "DSpark",
    "lilicorr": "LiLiCorr",
}


def source_name(source: str) -> str:
    return _SOURCES.get(source, source)


def model_name(model: str) -> str:
    return Path(model).name or model


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
