"""Running llama.cpp's programs and reading their figures."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

KL_CONTEXT = 512


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    ggufs: Path
    threads: int

    def gguf(self, size: str, bits: int | None) -> Path:
        return self.ggufs / f"{size}-{f'q{bits}_0' if bits else 'f16'}.gguf"

    def run(self, program: str, model: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(part) for part in (self.programs / program, "-m", model, "-t", self.threads, *arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise SystemExit(f"{program} failed:\n{result.stderr[-1000:]}")
        return result

    def rate(self, model: Path, *, read: int = 0, write: int = 0, context: int = 0) -> float:
        """Tokens per second of reading a prompt or of writing a reply."""
        result = self.run("llama-bench", model, "-p", read, "-n", write, "-d", context, "-r", 1, "-o", "json")
        return json.loads(result.stdout)[0]["avg_ts"]

    def speculative_rates(self, model: Path, drafter: Path, prompt: str, tokens: int, temperature: float) -> dict:
        """Tokens per second of each way to speculate. The prompt has its template, and nothing filters the draws."""
        shared = ("-p", prompt, "--no-escape", "-n", tokens, "-c", 2048, "--temp", temperature, "--seed", 1)
        shared += ("--top-k", 0, "--top-p", 1, "--min-p", 0)
        draft = ("-md", drafter, "-td", self.threads, "--spec-type", "draft-simple", "--spec-draft-sampling")
        draft += ("probabilistic" if temperature else "greedy", "--spec-draft-n-max")
        runs = {f"draft {n}": self.run("llama-speculative-simple", model, *shared, *draft, n) for n in (3, 7)}
        runs["lookup"] = self.run("llama-lookup", model, *shared)
        return {name: _figure(r"decoded .* speed: +([\d.]+)", result) for name, result in runs.items()}

    def write_reference(self, model: Path, text: Path, chunks: int, reference: Path) -> np.ndarray:
        """Store the model's distributions over a text, and return its tokens, [chunks, KL_CONTEXT]."""
        sizes = ("-c", KL_CONTEXT, "-b", KL_CONTEXT, "--chunks", chunks)
        self.run("llama-perplexity", model, "-f", text, *sizes, "--kl-divergence-base", reference)
        context, _, count = np.fromfile(reference, np.int32, 3, offset=8)
        return np.fromfile(reference, np.int32, count * context, offset=20).reshape(count, context)

    def kl(self, model: Path, reference: Path) -> float:
        """The mean over the second half of each chunk."""
        arguments = ("-c", KL_CONTEXT, "-b", KL_CONTEXT, "--kl-divergence-base", reference, "--kl-divergence")
        return _figure(r"Mean +KLD: +([\d.]+)", self.run("llama-perplexity", model, *arguments))


def _figure(pattern: str, result: subprocess.CompletedProcess[str]) -> float:
    return float(re.findall(pattern, result.stdout + result.stderr)[-1])
