"""Running a function on several ranks on loopback, as mlx.launch would. Its own loop would spin on a core."""

import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SECONDS = 240  # that any rank may take
ONE_THREAD = {"EDGESPEC_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@contextlib.contextmanager
def started(commands, environments=None, **options):
    """One process for each command, in the order of the ranks. Any that is left at the end is killed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        hosts = Path(folder, "hosts.json")
        hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(len(commands))]))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT} | options
        processes = []
        for rank, command in enumerate(commands):
            own = {"MLX_HOSTFILE": str(hosts), "MLX_RANK": str(rank), **(environments[rank] if environments else {})}
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | own, **options))
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def free_run(count):
    """The first of so many free ports in a row, which is what mlx.launch takes."""
    while True:
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as stack:
            (first,) = free_ports(1)
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def command_for(function, *arguments):
    """It calls a function of a file with the arguments, as JSON gives them back, and prints the result as JSON."""
    source = function.__code__.co_filename
    return [sys.executable, "-m", "tests.ranks", source, function.__name__, json.dumps(arguments, default=str)]


def on_ranks(count, function, *arguments, environments=None):
    """What the function returns on rank 0. Every rank must end well."""
    with started([command_for(function, *arguments)] * count, environments) as processes:
        ends = [(*process.communicate(timeout=SECONDS), process.returncode) for process in processes]
    assert [code for _, _, code in ends] == [0] * count, "\n".join(errors for _, errors, _ in ends)
    return json.loads(ends[0][0].splitlines()[-1])


def rank():
    return int(os.environ["MLX_RANK"])


def split(model, **options):
    """For a `for` loop, whose body runs once on rank 0, with the session. The other ranks go on when it has ended."""
    import edgespec

    try:
        session = edgespec.load(model, distributed=True, **options)
    except SystemExit:
        return
    with session:
        yield session


if __name__ == "__main__":
    source, name, arguments = sys.argv[1:]
    print(json.dumps(runpy.run_path(source)[name](*json.loads(arguments))))
