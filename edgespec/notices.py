"""One-sentence notices of fallbacks and rebuilds, sent to the `edgespec` logger."""

import logging
from functools import cache

logger = logging.getLogger("edgespec")


def notice(sentence: str) -> None:
    logger.warning("%s", sentence)


@cache
def notice_once(sentence: str) -> None:
    """Say something about the machine or the installation, once in a process."""
    notice(sentence)
