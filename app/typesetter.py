"""A program that turns TeX into SVG, a line of JSON each way, until its input ends.

A formula takes ziamath 5 to 25 ms of pure Python. On a thread, that would hold up the window and decoding alike.
"""

import json
import re
import sys

import ziamath

_MACRO = re.compile(r"\\(def|(re)?new(command|environment))\b")  # which could expand for ever


def svg_of(tex: str, size: float, colour: str, displayed: bool) -> str | None:
    """None if it cannot be typeset faithfully."""
    tex = re.sub(r"(?<!\\)%", r"\\%", tex)  # models mean a percentage, and never a comment
    bare = re.sub(r"\\.", "", tex)
    if _MACRO.search(tex) or bare.count("{") != bare.count("}"):
        return None
    try:
        drawn = ziamath.Latex(tex, size=size, color=colour, inline=not displayed)
        signs = "".join(drawn.mathml.itertext())
        # It would spell out a command that it does not know, and draw a box for a letter that its font lacks.
        if re.search(r"\\[A-Za-z]", signs) or not all(drawn.font.glyphindex(sign) for sign in "".join(signs.split())):
            return None
        return drawn.svg()
    except Exception:  # bad TeX raises errors of many kinds
        return None


if __name__ == "__main__":
    ziamath.config.svg2 = False  # Qt draws only SVG 1
    for line in sys.stdin:
        print(json.dumps(svg_of(*json.loads(line))), flush=True)
