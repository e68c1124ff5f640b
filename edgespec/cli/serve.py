"""`edgespec serve`."""

import signal
from contextlib import closing
from typing import Annotated

import edgespec
from edgespec.cli import terminal
from edgespec.cli.options import ServedModelOptions, SettingOptions, flag, grouped
from edgespec.cli.signals import cancelling
from edgespec.server.guards import KEY_VARIABLE, checked_access
from edgespec.server.listening import HOST, PORT, listen


@grouped
def serve(
    loading: ServedModelOptions,
    settings: SettingOptions,
    host: Annotated[str, flag("ADDRESS", f"Where to listen. Default: {HOST}. Off loopback it needs a key.")] = HOST,
    port: Annotated[int, flag("N", f"Default: {PORT}; 0 takes a free one.")] = PORT,
    api_key: Annotated[str | None, flag("KEY", f"The key that clients must send. Default: ${KEY_VARIABLE}.")] = None,
    allow_origin: Annotated[list[str] | None, flag("URL", "Let web pages of this origin use it. Repeats.")] = None,
    allow_host: Annotated[list[str] | None, flag("NAME", "Accept this Host, such as a proxy's. Repeats.")] = None,
) -> None:
    """Serve the OpenAI and Anthropic APIs. The settings are the defaults of every request."""
    given, access = settings.given(), checked_access(host, api_key, allow_origin or (), allow_host or ())
    listen(host, port).close()  # a port that is taken costs no load
    given |= {"host": host, "port": port, "api_key": access.api_key}
    given |= {"allow_origins": access.origins, "allow_hosts": access.allowed_hosts}
    from edgespec.server.server import Server  # now, while the garbage collector is paused

    with closing(edgespec.ModelPool()) as pool:
        session = loading.load(pool, remember=True)
        with Server(pool, log=terminal.say, **given) as server, cancelling() as cancel:
            _greet(session, server.url, keyed=access.api_key is not None)
            server.run(cancel)
    if cancel.number == signal.SIGINT:
        raise KeyboardInterrupt


def _greet(session: "edgespec.Session", url: str, *, keyed: bool) -> None:
    key = "KEY" if keyed else "any"
    terminal.say(
        f"Serving {session.model} at {url}, with a context of {session.context_length:,} tokens. Ctrl-C stops it.\n"
        f"  OpenAI clients:     OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={key}\n"
        f"  Anthropic clients:  ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY={key}"
    )
