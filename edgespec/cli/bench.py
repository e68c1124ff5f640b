"""`edgespec bench`: plain against speculative decoding on this machine."""

from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import Annotated, Any

import typer

import edgespec
from edgespec.cli import terminal
from edgespec.cli.bench_prompts import PROMPTS
from edgespec.cli.options import Json, ModelOptions, SettingOptions, flag, grouped
from edgespec.errors import EdgespecError, InputError

_ROUNDING = 0.3  # two steps of bfloat16 at a logit of 16 to 32: the most that rounding can put between two tokens
_LOOPING = 0.5  # text is flagged if fewer of its runs of 8 tokens than this are new

_EXACT = "Rows are exact: drafting cannot change a token.\n"
_INEXACT = "Rows are not exact: rounding can change a token. --exact prevents that.\n"


@grouped
def bench(
    *,
    command_line: typer.Context,
    model: ModelOptions,
    settings: SettingOptions,
    kinds: Annotated[
        list[str] | None, flag("KIND", f"Only this prompt: {', '.join(PROMPTS)}. Repeats.", "--kind")
    ] = None,
    repeats: Annotated[int, flag("N", "Runs of each side, taken in turn. Default: 3.")] = 3,
    as_json: Json = False,
) -> None:
    """Time plain against speculative decoding, and compare the tokens."""
    command_line.with_resource(model.on_first_rank())
    given: dict[str, Any] = {"max_tokens": 128, "seed": 1} | settings.given()
    if unknown := [kind for kind in kinds or () if kind not in PROMPTS]:
        raise InputError(f"--kind must be one of {', '.join(PROMPTS)}, not {unknown[0]!r}.")
    if repeats < 1:
        raise InputError(f"--repeats must be at least 1, not {repeats}.")
    with model.load() as session:
        rows = [_measure(session, kind, repeats, given) for kind in kinds or PROMPTS]
        speedup = geometric_mean(row["speedup"] for row in rows)
        setup = {"model": session.model, "backend": session.backend, "drafters": session.drafters, "settings": given}
    terminal.status("")
    if as_json:
        terminal.write_json(setup | {"exact": session.exact, "speedup": speedup, "prompts": rows})
    else:
        terminal.write(_table(rows, speedup) + (_EXACT if session.exact else _INEXACT))
    lossless = given.get("strategy", "").lower() != "topp"
    if lossless and (parted := [row["kind"] for row in rows if _is_fault(row)]):
        raise EdgespecError(
            f"Drafting changed the tokens of {', '.join(parted)} by more than rounding can. Please report it."
        )


def is_repetitive(tokens: Sequence[int]) -> bool:
    """Text that loops is easy to draft, so its speed says little."""
    runs = [tuple(tokens[start : start + 8]) for start in range(len(tokens) - 7)]
    return len(set(runs)) < _LOOPING * len(runs)


def _is_fault(row: dict[str, Any]) -> bool:
    """Where logits are exact, nothing is rounded differently, so any difference is one."""
    return not row["identical"] and (row["exact"] or row["logit_gap"] > _ROUNDING)


def _measure(session: "edgespec.Session", kind: str, repeats: int, settings: dict[str, Any]) -> dict[str, Any]:
    runs = []
    for repeat in range(repeats):
        terminal.status(f"Timing {kind}, run {repeat + 1} of {repeats}")
        with session.chat() as chat:
            chat.scope = f"{kind} {repeat}"  # or n-grams would draft the reply from an earlier run's
            chat.send(PROMPTS[kind], **settings)
            runs.append(chat.compare())
    worst = max(runs, key=lambda run: (not run.identical, run.logit_gap or 0))
    return {
        "kind": kind,
        "tokens": len(worst.drafted.tokens),
        "plain_tps": median(run.plain.stats.decode_tps for run in runs),
        "speculative_tps": median(run.drafted.stats.decode_tps for run in runs),
        "speedup": median(run.speedup for run in runs),
        "acceptance": median(run.drafted.stats.acceptance for run in runs),
        "pacing": runs[-1].drafted.stats.pacing,
        "exact": worst.drafted.stats.exact,
        "identical": worst.identical,
        "first_difference": worst.first_difference,
        "logit_gap": worst.logit_gap,
        "repetitive": is_repetitive(worst.drafted.tokens),
    }


def _table(rows: list[dict[str, Any]], speedup: float) -> str:
    lines = [["prompt", "tokens", "plain/s", "speculative/s", "speed-up", "acceptance", "same tokens"]]
    for row in rows:
        same = "yes" if row["identical"] else f"until {row['first_difference']} (logit gap {row['logit_gap']:.3f})"
        rates = (f"{row[name]:.1f}" for name in ("plain_tps", "speculative_tps"))
        remark = "; the text loops" if row["repetitive"] else ""
        lines.append(
            [row["kind"], row["tokens"], *rates, f"{row['speedup']:.2f}x", f"{row['acceptance']:.0%}", same + remark]
        )
    table = terminal.table([*lines, ["geometric mean", "", "", "", f"{speedup:.2f}x", "", ""]])
    return table + "\n" + terminal.table([[row["kind"], row["pacing"]] for row in rows]) + "\n"
