"""Answer several requests in the same rounds, each with its own settings.

python examples/batch.py [MODEL]
"""

import sys

import edgespec

REQUESTS = [
    "What is the capital of France?",
    {"prompt": "Name a colour.", "temperature": 0.9, "seed": 1},
    {"prompt": "Count from 1 to 10, with commas.", "stop": ["5"]},
]

with edgespec.load(sys.argv[1] if sys.argv[1:] else None) as session:
    for reply in session.generate(REQUESTS, max_tokens=30):
        print(f"[{reply.finish_reason}] {reply.text!r}")
