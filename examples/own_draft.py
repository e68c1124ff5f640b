"""Check a guess of your own in one pass, go back, and try another.

python examples/own_draft.py [MODEL]
"""

import sys

import edgespec

with edgespec.load(sys.argv[1] if sys.argv[1:] else None, draft="none") as session:
    sequence = session.sequence("Monday, Tuesday, Wednesday,")
    start = sequence.checkpoint()
    for guess in (" Thursday, Friday, Saturday", " Thursday, March, April"):
        sequence.restore(start)
        draft = sequence.propose(session.encode(guess))
        agreed = sequence.verify()
        text = "".join(chunk.text for chunk in sequence.accept())
        print(f"The model agrees with {agreed} of {len(draft)} tokens, and says {text!r}.")
