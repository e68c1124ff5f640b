"""The variables that the user's terminal has, which an app that Finder started lacks."""

import contextlib
import functools
import json
import os
import shlex
import subprocess
import sys
import tempfile

_SYSTEM_PATH = {"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}
_DESKTOP_PATH = {"/usr/games", "/usr/local/games", "/snap/bin", ""}
_REPORT = "import json, os, sys; open(sys.argv[1], 'w').write(json.dumps(dict(os.environ)))"
_SHELL_SECONDS = 10


def user_environment() -> dict[str, str]:
    """This process's. If its PATH has only the system's folders, then with the login shell's PATH and other names."""
    own = dict(os.environ)
    if not set(own.get("PATH", "").split(os.pathsep)) <= _SYSTEM_PATH | _DESKTOP_PATH:
        return own
    login = _login_environment(own.get("SHELL") or "/bin/sh")
    return login | own | {"PATH": os.pathsep.join(filter(None, [login.get("PATH"), own.get("PATH")]))}


@functools.cache
def _login_environment(shell: str) -> dict[str, str]:
    """Interactive too, since nvm and its like are set up in .zshrc. By a file, since profiles print greetings."""
    quiet = subprocess.DEVNULL
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        command = [shell, "-i", "-l", "-c", shlex.join([sys.executable, "-I", "-c", _REPORT, file.name])]
        subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_SHELL_SECONDS, start_new_session=True)
        return json.load(file)
    return {}
