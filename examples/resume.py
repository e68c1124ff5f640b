"""Carry on one chat from run to run. Each run reads only its new message.

python examples/resume.py [MODEL]
"""

import sys
from pathlib import Path

import edgespec

FILE = Path("story.edgespec")

with edgespec.load(sys.argv[1] if sys.argv[1:] else None) as session:
    chat = session.resume(FILE) if FILE.exists() else session.chat(temperature=0.7, max_tokens=40)
    reply = chat.send("And then?" if chat.messages else "Begin a story about a lighthouse.")
    chat.save(FILE)

print(reply.text)
print(f"{reply.stats.cached_tokens} of {reply.stats.prompt_tokens} prompt tokens came from the cache.")
