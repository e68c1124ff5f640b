"""An agent: the model calls two Python functions, and answers from their results.

python examples/agent.py [MODEL] [--think]
"""

import sys

import edgespec


def price(item: str) -> float:
    """The price of one item in the shop, in euros."""
    return {"kettle": 24.5, "teapot": 13.25}[item.lower()]


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


think = "--think" in sys.argv
models = [word for word in sys.argv[1:] if word != "--think"]
with edgespec.load(models[0] if models else "HuggingFaceTB/SmolLM3-3B") as session:
    chat = session.chat(tools=[price, multiply], think=think, think_budget=500, max_tokens=700)
    print(chat.send("Look up the price of a kettle, then multiply it by 17.", parallel_tool_calls=False).text)
