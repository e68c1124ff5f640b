"""Stream a reply, then replay it with no drafter to see what drafting gained.

python examples/compare.py [MODEL]
"""

import sys

import edgespec

with edgespec.load(sys.argv[1] if sys.argv[1:] else None) as session:
    chat = session.chat()
    for chunk in chat.stream("Write a Python function that reverses a string.", max_tokens=60):
        print(chunk.text, end="", flush=True)
    comparison = chat.compare()

print(f"\n\n{comparison.speedup:.2f}× the plain speed, with {comparison.drafted.stats.acceptance:.0%} acceptance.")
print("Same tokens." if comparison.identical else f"The tokens part at {comparison.first_difference}.")
