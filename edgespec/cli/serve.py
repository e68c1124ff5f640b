"""`edgespec serve`."""

import signal
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import edgespec
from edgespec.cli import collector, terminal
from edgespec.cli.options import ServedModelOptions, SettingOptions, flag, grouped
from edgespec.cli.signals import cancelling
from edgespec.errors import InputError
from edgespec.server.guards import KEY_VARIABLE, checked_access
from edgespec.server.listening import HOST, PORT, listen


@dataclass(frozen=True)
class ServerOptions:
    """Where the server listens, who may use it, and how long its models stay."""

    host: Annotated[str, flag("ADDRESS", f"Where to listen. Default: {HOST}. Off loopback it needs a key.")] = HOST
    port: Annotated[int, flag("N", f"Default: {PORT}; 0 takes a free one.")] = PORT
    api_key: Annotated[str | None, flag("KEY", f"The key that clients must send. Default: ${KEY_VARIABLE}.")] = None
    allow_origin: Annotated[list[str] | None, flag("URL", "Let web pages of this origin use it. Repeats.")] = None
    allow_host: Annotated[list[str] | None, flag("NAME", "Accept this Host, such as a proxy's. Repeats.")] = None
    idle_unload: Annotated[float | None, flag("SECONDS", "Unload a model that is unused for so long.")] = None

    def arguments(self) -> dict[str, Any]:
        """Those of `Server`, checked, so that a mistake costs no load."""
        access = checked_access(self.host, self.api_key, self.allow_origin or (), self.allow_host or ())
        if not (self.idle_unload is None or self.idle_unload >= 0):
            raise InputError(f"--idle-unload must be a number of at least 0, not {self.idle_unload}.")
        arguments = {"host": self.host, "port": self.port, "api_key": access.api_key, "idle_unload": self.idle_unload}
        return arguments | {"allow_origins": access.origins, "allow_hosts": access.allowed_hosts}


@grouped
def serve(loading: ServedModelOptions, settings: SettingOptions, serving: ServerOptions) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs. The settings are the defaults of every request."""
    with loading.on_first_rank():
        if loading.distributed and serving.idle_unload is not None:
            raise InputError("--idle-unload cannot be used with --distributed, since the ranks load only once.")
        run_server(loading, settings, serving, remember=not loading.distributed)


def run_server(
    loading: ServedModelOptions, settings: SettingOptions, serving: ServerOptions, *, remember: bool
) -> None:
    """Serve until a signal comes. With `remember`, a model that replies becomes the default."""
    given = settings.given() | serving.arguments()
    listen(serving.host, serving.port).close()  # a port that is taken costs no load
    from edgespec.server.server import Server  # now, while the garbage collector is paused

    with closing(edgespec.ModelPool()) as pool:
        context = _load(pool, loading)
        if remember and pool.session:
            edgespec.set_default_model(pool.model)
        with Server(pool, log=terminal.say, **given) as server, cancelling() as cancel:
            _greet(pool.model, context, server.url, keyed=given["api_key"] is not None)
            server.run(cancel)
    if cancel.number == signal.SIGINT:
        raise KeyboardInterrupt


def _load(pool: "edgespec.ModelPool", loading: ServedModelOptions) -> int:
    """Load the main model, which may be of any kind unless it is split, and return its context."""
    if loading.distributed:
        return loading.load(pool).context_length
    arguments = loading.arguments()
    with terminal.loading() as progress:
        collector.resume()
        return pool.add(**arguments, progress=progress).context_length


def _greet(model: str, context: int, url: str, *, keyed: bool) -> None:
    key = "KEY" if keyed else "any"
    terminal.say(
        f"Serving {model} at {url}, with a context of {context:,} tokens. Ctrl-C stops it.\n"
        f"  OpenAI clients:     OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={key}\n"
        f"  Anthropic clients:  ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY={key}"
    )
