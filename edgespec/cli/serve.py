"""`edgespec serve`."""

import signal
from contextlib import closing
from typing import Annotated

import edgespec
from edgespec.cli import collector, terminal
from edgespec.cli.options import ServedModelOptions, SettingOptions, flag, grouped
from edgespec.cli.signals import cancelling
from edgespec.errors import InputError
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
    idle_unload: Annotated[float | None, flag("SECONDS", "Unload a model that is unused for so long.")] = None,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs. The settings are the defaults of every request."""
    given, access = settings.given(), checked_access(host, api_key, allow_origin or (), allow_host or ())
    check_idle_unload(idle_unload)
    listen(host, port).close()  # a port that is taken costs no load
    given |= {"host": host, "port": port, "api_key": access.api_key, "idle_unload": idle_unload}
    given |= {"allow_origins": access.origins, "allow_hosts": access.allowed_hosts}
    from edgespec.server.server import Server  # now, while the garbage collector is paused

    with closing(edgespec.ModelPool()) as pool:
        context = _load(pool, loading)
        with Server(pool, log=terminal.say, **given) as server, cancelling() as cancel:
            _greet(pool.model, context, server.url, keyed=access.api_key is not None)
            server.run(cancel)
    if cancel.number == signal.SIGINT:
        raise KeyboardInterrupt


def check_idle_unload(seconds: float | None) -> None:
    if not (seconds is None or seconds >= 0):
        raise InputError(f"--idle-unload must be a number of at least 0, not {seconds}.")


def _load(pool: "edgespec.ModelPool", loading: ServedModelOptions) -> int:
    """Load the main model, which may be of any kind, and return its context. Only one that replies is remembered."""
    arguments = loading.arguments()
    with terminal.loading() as progress:
        collector.resume()
        context = pool.add(**arguments, progress=progress).context_length
    if pool.session:
        edgespec.set_default_model(pool.model)
    return context


def _greet(model: str, context: int, url: str, *, keyed: bool) -> None:
    key = "KEY" if keyed else "any"
    terminal.say(
        f"Serving {model} at {url}, with a context of {context:,} tokens. Ctrl-C stops it.\n"
        f"  OpenAI clients:     OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={key}\n"
        f"  Anthropic clients:  ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY={key}"
    )
