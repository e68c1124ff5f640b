"""What an app that Finder started lacks, beside one that a terminal did."""

import contextlib
import errno
import os
import resource
from collections.abc import Callable

BUNDLE_VARIABLE = "CFProcessPath"  # set by the bundle's launcher
# Granting the bundle Full Disk Access is reported not to help, since macOS sees only the shell that runs its script.
PRIVATE_FOLDERS = (
    "macOS keeps edgespec.app out of Documents, Desktop, Downloads, iCloud Drive and other disks. "
    "To allow them, start the app from Terminal with `edgespec app`, or `./run app` in a clone."
)
_OPEN_FILES = 10_240  # the most that every macOS grants


def allow_more_open_files() -> None:
    """Finder starts an app with 256, which the server's connections or a model's shards can use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def explain_refusal(failure: str, notice: Callable[[str], None]) -> None:
    """macOS refuses a private folder with EPERM, where a file's own permissions give EACCES."""
    if BUNDLE_VARIABLE in os.environ and os.strerror(errno.EPERM) in failure:
        notice(f"{PRIVATE_FOLDERS} Or use another folder.")
