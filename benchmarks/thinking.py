"""Asks a thinking model ten short questions under small budgets, and counts the clean answers.

    python -m benchmarks.thinking [MODEL]

An answer is clean if the model ends it, it has the right answer in it, and it holds no mark of thinking.
"""

import re
import sys

import edgespec

BUDGETS = (8, 32, 128)
ANSWER_TOKENS = 600
# Each with a pattern that a right answer has.
QUESTIONS = {
    "What is the capital of Australia?": "Canberra",
    "What is 17 times 6?": "102",
    "Which planet is closest to the Sun?": "Mercury",
    "Translate 'good morning' into French.": "[Bb]onjour",
    "Is 91 a prime number?": "not a prime",
    "Who wrote Pride and Prejudice?": "Austen",
    "How many minutes are in three hours?": "180",
    "What is the chemical symbol for gold?": r"\bAu\b",
    "Which is larger, 0.9 or 0.11?": r"0\.9\W* is larger",
    "What colour do blue and yellow paint make?": "green",
}


def main(model: str) -> None:
    with edgespec.load(model, draft="ngram") as session:
        for budget in BUDGETS:
            replies = session.generate(list(QUESTIONS), think_budget=budget, max_tokens=budget + ANSWER_TOKENS)
            clean = 0
            for right, reply in zip(QUESTIONS.values(), replies, strict=True):
                if reply.finish_reason == "eos" and re.search(right, reply.text) and "think>" not in reply.text:
                    clean += 1
                else:
                    print(f"Not clean: {reply.text!r}")
            print(f"A budget of {budget}: {clean} of {len(QUESTIONS)} clean", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM3-3B")
