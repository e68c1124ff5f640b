"""How many rows a pass can have, and how far back a cache can go."""

import mlx.core as mx

from edgespec import limits

ROUND_ROWS = limits.DRAFT_TOKENS + 1  # the most in a pass that can be kept in part
UNDOABLE_ROWS = ROUND_ROWS + 1  # kept beyond a window, so that the pass before the latest can be undone too
LIVE_STATES = 3  # of a state that each pass replaces: the newest, and those of the two brief marks that still serve


def prompt_step(*, pinned: bool = False) -> int:
    """How many tokens of a prompt to read in one pass. A cancel waits for at most that many."""
    if mx.default_device() != mx.gpu:
        return 128
    return 256 if pinned else 1024  # a shared prefix is read again from the last pinned end
