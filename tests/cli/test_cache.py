import http.client
import json
import re
import signal
from contextlib import closing

import edgespec as library
from tests.cli.conftest import assert_refused

PROMPT = "The quick brown fox jumps over the lazy dog. " * 4


def test_a_server_that_is_terminated_leaves_its_prompts_and_the_command_empties_them(start, edgespec, model, home):
    assert json.loads(edgespec("cache", "--json").out)["size_bytes"] == 0
    process = start("serve", "-m", model, "--port", 0, "--draft", "none", "--disk-cache-gb", 0.5)
    address = next(found[0] for line in process.stderr if (found := re.search(r"127\.0\.0\.1:\d+", line.decode())))
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": PROMPT, "max_tokens": 1}))
        assert connection.getresponse().status == 200
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0

    def cached(scope):
        with library.load(model, draft="none", disk_cache_gb=0.5) as session:
            return session.submit(PROMPT, raw=True, scope=scope, max_tokens=1).result().stats.cached_tokens

    assert (cached("server"), cached("")) == (len(PROMPT) - 1, 0)
    folder = home / "cache" / "prefixes"
    size = sum(file.stat().st_size for file in folder.iterdir())
    assert json.loads(edgespec("cache", "--json").out) == {"folder": str(folder), "size_bytes": size, "files": 2}
    assert f"{size / 1e3:.1f} kB" in edgespec("cache").out
    assert_refused(edgespec("state", next(folder.iterdir())), "part of the cache on disk")
    assert f"frees {size / 1e3:.1f} kB" in edgespec("cache", "clear").err
    assert not list(folder.iterdir())


def test_bad_input_is_refused(edgespec):
    assert_refused(edgespec("cache", "empty"), "edgespec cache clear")
    refused = edgespec("serve", "-m", "./absent", "--port", 0, "--disk-cache-gb", "nan")
    assert_refused(refused, "--disk-cache-gb must be a number")
    assert_refused(edgespec("chat", "--disk-cache-gb", 1), "No such option")
