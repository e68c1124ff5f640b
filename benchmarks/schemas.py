"""Answers under a JSON schema: whether they are valid, what the masks cost, and whether drafts disturb the masks.

python -m benchmarks.schemas [--recorded FOLDER] [MEASURE ...]

`replay` needs `--recorded`: the folder maskbench/data of JSONSchemaBench (github.com/guidance-ai/jsonschemabench).
"""

import argparse
import itertools
import json
import random
from collections import Counter
from pathlib import Path
from statistics import median

import mlx.core as mx
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

import edgespec
from benchmarks.scheduler import LARGE, SMALL
from benchmarks.sessions import timed
from edgespec.models.loading.progress import ignore
from edgespec.models.model import Model, load_model
from edgespec.session.grammars import answer_check, compiled_for
from edgespec.session.request import raw_request
from edgespec.session.sampler import Sampler

_THINGS = (
    "invoice",
    "password",
    "parcel",
    "mobile app",
    "subscription",
    "export",
    "card",
    "profile",
    "order",
    "report",
)
_TROUBLES = ("is missing", "shows an error", "was changed by someone else", "has been late for a week", "appears twice")
TICKETS = [f"Classify this support ticket, as JSON: My {a} {b}." for a, b in itertools.product(_THINGS, _TROUBLES)]
_MOST_TOKENS = 300  # of a recorded instance; longer ones are left out, for time


class Ticket(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    category: str = Field(pattern="^(billing|account|shipping|bug)$")
    urgent: bool
    summary: str = Field(max_length=80)


def tickets(options: argparse.Namespace) -> None:
    asked = {"schema": Ticket.model_json_schema(), "temperature": 0.7, "seed": 1}
    with edgespec.load(SMALL, bits=8, draft="ngram") as session:
        drafted, plain = (list(session.generate(TICKETS, draft_tokens=count, **asked)) for count in (4, 0))
    valid, same = sum(map(_is_ticket, drafted)), sum(a.tokens == b.tokens for a, b in zip(drafted, plain, strict=True))
    share = sum(reply.stats.accepted for reply in drafted) / sum(len(reply.tokens) for reply in drafted)
    print(f"{valid} of {len(TICKETS)} are valid, and {same} are the same with no drafter; {share:.0%} came from drafts")


def speed(options: argparse.Namespace) -> None:
    """The plain replies advance a token each in turn, since a machine's speed drifts by more than they differ."""
    held = {"schema": Ticket.model_json_schema()}
    with edgespec.load(LARGE, bits=8, draft="none") as session:
        slowdowns = []
        for ticket in TICKETS[1 :: len(TICKETS) // 5]:
            streams = [timed(session.chat().stream(ticket, max_tokens=40, **each)) for each in (held, {})]
            seconds = np.array([[each[1] for each in pair] for pair in zip(*streams, strict=False)])[1:]
            slowdowns.append(median(seconds[:, 0] / seconds[:, 1]))
    print(f"A plain token takes {median(slowdowns):.3f} times as long under the schema")


def replay(options: argparse.Namespace) -> None:
    model, choice, counts = load_model(SMALL, bits=8, progress=ignore), random.Random(0), Counter[str]()
    files = sorted(Path(options.recorded).glob("*.json"))
    for file in choice.sample(files, min(options.schemas, len(files))):
        case = json.loads(file.read_text())
        try:
            request = raw_request(model, [0], edgespec.Settings(schema=case["schema"])).checked(model)
        except edgespec.InputError:
            counts["schemas refused"] += 1
            continue
        check = answer_check(request.settings)
        counts["schemas"] += 1
        counts["schemas checked at the end"] += check is not None
        for test in case.get("tests", ()):
            tokens = [
                *model.tokenizer.encode(json.dumps(test["data"], ensure_ascii=False)),
                min(model.tokenizer.end_tokens),
            ]
            if len(tokens) <= _MOST_TOKENS:
                ours = _legal_with_drafts(Sampler(model, request), model, tokens, choice)
                counts["instances"] += 1
                counts["as a fresh matcher"] += ours == _legal(model, request.answer_grammar, tokens)
                accepted = ours == len(tokens) and not (check and check.mismatch(json.dumps(test["data"])))
                counts["as recorded"] += accepted == test["valid"]
                counts["invalid, yet accepted"] += accepted and not test["valid"]
    print(", ".join(f"{name}: {count:,}" for name, count in counts.items()))


def _legal(model: Model, grammar: str, tokens: list[int]) -> int:
    """How many tokens pass the masks of a matcher that is only ever advanced."""
    matcher = compiled_for(model, grammar).first.deep_copy()
    for index, token in enumerate(tokens):
        if not matcher.compute_logit_bias()[token]:
            return index
        matcher.consume_token(token)
    return len(tokens)


def _legal_with_drafts(sampler: Sampler, model: Model, tokens: list[int], choice: random.Random) -> int:
    """The same, in rounds whose drafts go astray along legal and illegal tokens, with rollbacks between them."""
    done = 0
    while done < len(tokens):
        right = tokens[done : done + choice.randint(0, 5)][: len(tokens) - done - 1]
        draft = [*right, *choice.choices(tokens, k=choice.randint(0, 3))]
        sampler.forced()
        rows = np.array(sampler.adjust(mx.zeros((len(draft) + 1, model.width)), mx.array(draft, mx.int32), 0))
        for row in rows[: len(right) + 1]:
            if row[tokens[done]] < 0:
                return done
            sampler.advance([tokens[done]])
            done += 1
        if done < len(tokens) and choice.random() < 0.05:
            done = max(0, done - choice.randint(1, 6))
            sampler.rewind(done)
    return done


def _is_ticket(reply: edgespec.Reply) -> bool:
    try:
        Ticket.model_validate_json(reply.text)
    except ValidationError:
        return False
    return True


def main() -> None:
    measures = {measure.__name__: measure for measure in (tickets, speed, replay)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"any of {', '.join(measures)}; default: all")
    parser.add_argument("--recorded", metavar="FOLDER")
    parser.add_argument("--schemas", type=int, default=1000, help="how many to replay; default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(measures):
        parser.error(f"there is no measure called {unknown.pop()}")
    for name in options.measures or measures:
        if name == "replay" and not options.recorded:
            print("replay: skipped, since it needs --recorded")
        else:
            measures[name](options)


if __name__ == "__main__":
    main()
