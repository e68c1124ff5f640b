"""The prompts of `edgespec bench`, one for each kind of work."""

_REPORT = """\
The town council met on Tuesday to decide the future of the old railway bridge, which has been closed to traffic since \
an inspection found cracks in two of its five piers. Engineers gave three options: repair the piers for 2.1 million, \
replace the whole bridge for 6.4 million, or keep it for walkers and cyclists only, at a cost of 400,000. Shop owners \
on the east bank said that their takings have fallen by a fifth since the closure, because drivers must now make a \
detour of eleven kilometres. Several residents answered that the streets near the school have been quieter and safer. \
The treasurer warned that a full replacement would delay the new library by at least four years. After three hours \
of debate the council voted seven to four to repair the piers, to ban lorries from the bridge, and to ask the region \
for half of the money. Work should begin in April and last nine months."""

_CLASS = """\
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough of {name}")
        self.items[name] -= count

    def total(self):
        return sum(self.items.values())
"""

PROMPTS = {
    "chat": "I have just moved to a new city and know nobody. How would you go about making friends as an adult?",
    "code": "Write a Python function that merges two sorted lists into one sorted list, with a docstring and tests.",
    "maths": "A tank holds 480 litres. One pipe fills it at 12 litres a minute while a leak drains 4 litres a minute. "
    "It starts a quarter full. How long does it take to fill? Work step by step.",
    "summary": f"Summarize this report in one paragraph.\n\n{_REPORT}",
    "edit": f"Rename `items` to `stock` in this class, and give the whole class back.\n\n```python\n{_CLASS}```",
}
