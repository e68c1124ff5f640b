"""Drafting on a mix of prompts, against plain decoding and against llama.cpp's best for each prompt, on Linux.

python benchmarks/mix.py MODEL --llama-server PROGRAM --gguf FILE [--draft-gguf FILE] [--json FILE]

Replies are greedy, at 8 bits, and timed from their first token. Both sides get the same threads, which EDGESPEC_THREADS
sets. llama.cpp takes a draft model only if it has the target's vocabulary.
"""

import argparse
import json
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean

from server import calling, serving
from transformers import AutoTokenizer

import edgespec
from edgespec.mlx_kernels.backend import native
from edgespec.models.loading.hub import fetch

Rates = dict[str, float]  # tokens/s, by the way of decoding

PLAIN_TOKENS = 12  # of llama.cpp, whose plain rate does not depend on the text
# On other prompts, these beat its defaults: drafts of 3 whatever their confidence, and lookups by `ngram-cache`.
LLAMA_DRAFT = "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6"
LLAMA_LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"


def edgespec_rates(sessions: dict[str, edgespec.Session], prompt: list[int], tokens: int, folder: Path) -> Rates:
    """The ways take turns round by round, so that all meet an equally busy machine. The first reads the prompt."""
    (first, reader), *others = sessions.items()
    sequences = {first: reader.sequence(prompt, max_tokens=tokens, temperature=0)}
    while len(sequences[first].tokens) == len(prompt):
        reader.advance([sequences[first]])
    sequences[first].save(folder / "state")
    sequences |= {way: session.resume_sequence(folder / "state") for way, session in others}
    seconds = dict.fromkeys(sessions, 0.0)
    while going := [way for way, sequence in sequences.items() if not sequence.finished]:
        way = min(going, key=lambda way: len(sequences[way].tokens))
        began = time.perf_counter()
        sessions[way].advance([sequences[way]])
        seconds[way] += time.perf_counter() - began
    replies = {tuple(sequence.reply.tokens) for sequence in sequences.values()}
    for sequence in sequences.values():
        sequence.close()
    if len(replies) > 1:
        raise SystemExit("A drafter changed a reply.")
    timed = len(replies.pop()) - 1
    return {way: timed / seconds[way] for way in sessions}


def llama_rates(ports: dict[str, int], prompt: list[int], tokens: int) -> Rates:
    """The first server reads the prompt, and the others load its caches."""
    reader = next(iter(ports.values()))
    post(reader, "/completion", prompt=prompt, n_predict=1)
    post(reader, "/slots/0?action=save", filename="slot")
    rates = {}
    for way, port in ports.items():
        post(port, "/slots/0?action=restore", filename="slot")
        count = PLAIN_TOKENS if way == "plain" else tokens
        reply = post(port, "/completion", prompt=prompt, n_predict=count, temperature=0)
        rates[way] = reply["timings"]["predicted_per_second"]
    return rates


def post(port: int, path: str, **body: object) -> dict:
    with calling(port, path, body) as response:
        if response.status != 200:
            raise SystemExit(f"llama-server refused {path}: {response.read().decode()}")
        return json.load(response)


@contextmanager
def llama_servers(options: argparse.Namespace, folder: Path) -> Iterator[dict[str, int]]:
    """The port of a server for each way, since a request cannot choose one. They share the mapped weights."""
    threads = native().thread_count()
    command = (options.llama_server, "-m", options.gguf, "-t", threads, "-np", 1, "-c", 3328)
    command += ("--cache-ram", 0, "--slot-save-path", folder)
    ways = {"lookup": LLAMA_LOOKUP.split(), "plain": []}
    if options.draft_gguf:
        ways = {"draft": ["-md", options.draft_gguf, "-td", threads, *LLAMA_DRAFT.split()]} | ways
    with ExitStack() as stack:
        yield {way: stack.enter_context(serving(*command, *flags)) for way, flags in ways.items()}


def measure(options: argparse.Namespace) -> Iterator[dict]:
    tokenizer = AutoTokenizer.from_pretrained(fetch(options.model))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ports = stack.enter_context(llama_servers(options, folder))
        sessions = {
            draft: stack.enter_context(edgespec.load(options.model, bits=8, draft=draft))
            for draft in ("auto", "none", *([] if options.no_ngram else ["ngram"]))
        }
        for name, text in tomllib.loads(options.prompts.read_text(encoding="utf-8")).items():
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, enable_thinking=False
            )["input_ids"]
            ours = edgespec_rates(sessions, prompt, options.tokens, folder)
            theirs = llama_rates(ports, prompt, options.tokens)
            yield {"prompt": name, "prompt_tokens": len(prompt), "edgespec": ours, "llama.cpp": theirs}


def ratios(row: dict) -> dict[str, float]:
    ours, theirs = row["edgespec"], row["llama.cpp"]
    found = {
        "auto against llama.cpp's best": ours["auto"] / max(theirs.values()),
        "auto against plain": ours["auto"] / ours["none"],
        "plain against llama.cpp's plain": ours["none"] / theirs["plain"],
    }
    if "ngram" in ours:
        found["auto against the better of plain and n-grams"] = ours["auto"] / max(ours["none"], ours["ngram"])
        found["n-grams against plain"] = ours["ngram"] / ours["none"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-server", required=True, metavar="PROGRAM")
    parser.add_argument("--gguf", required=True, metavar="FILE", help="the model at Q8_0")
    parser.add_argument("--draft-gguf", metavar="FILE")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_suffix(".toml"), metavar="FILE")
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply; default: %(default)s")
    parser.add_argument("--no-ngram", action="store_true", help="leave out n-grams alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rates here")
    options, rows = parser.parse_args(), []
    for row in measure(options):
        rows.append(row)
        sides = (
            ", ".join(f"{way} {rate:.1f}" for way, rate in row[side].items()) for side in ("edgespec", "llama.cpp")
        )
        print(f"{row['prompt']:24}", "; llama.cpp: ".join(sides), flush=True)
        if options.json:
            options.json.write_text(json.dumps({"model": options.model, "rows": rows}, indent=1))
    for name in ratios(rows[0]):
        values = [ratios(row)[name] for row in rows]
        print(f"{name}: geometric mean {geometric_mean(values):.2f}, worst {min(values):.2f}, best {max(values):.2f}")


if __name__ == "__main__":
    main()
