"""`edgespec launch`."""

import shutil
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Annotated, Any

import typer

import edgespec
from edgespec.cli import terminal
from edgespec.cli.background import DISK_CACHE_GB, Log, ask, disk_cache_notice, is_serving, log_path
from edgespec.cli.launch.agents import AGENTS, Agent, Endpoint
from edgespec.cli.launch.process import AgentProcess, running
from edgespec.cli.launch.sharing import is_shared, private_key, sharing
from edgespec.cli.options import ModelOptions, ServedModelOptions, SettingOptions, flag, grouped
from edgespec.errors import InputError
from edgespec.server.guards import checked_access
from edgespec.server.listening import HOST, PORT, listen, url_at

Start = Callable[[Endpoint], AbstractContextManager[AgentProcess]]

_POLL_SECONDS = 0.2


@grouped
def launch(
    name: Annotated[str, typer.Argument(metavar="|".join(AGENTS), help="The agent, which must be on the PATH.")],
    loading: ModelOptions,
    settings: SettingOptions,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARGUMENT", help="For the agent, as is any flag that is not listed here."),
    ] = None,
    port: Annotated[int, flag("N", f"Of the server to use or start. Default: {PORT}; 0 starts one of its own.")] = PORT,
    disk_cache_gb: Annotated[
        float | None, flag("GB", f"Keep prompts on disk for the next start; 0 for none. Default: {DISK_CACHE_GB:g}.")
    ] = None,
) -> None:
    """Start a coding agent against a local model, on a running server or a new one."""
    loading.require_one_machine("launch")
    if name not in AGENTS:
        raise InputError(f"There is no agent {name!r}. Choose one of {', '.join(AGENTS)}.")
    if not (program := shutil.which(name)):
        raise InputError(f"{name} is not on the PATH. Install {AGENTS[name].title} first.")
    start = partial(_start, AGENTS[name], program, arguments or [])
    key, url = checked_access(HOST, None, ()).api_key, url_at(HOST, port)
    if 0 < port < 2**16 and is_serving(url):
        if (loading, settings, disk_cache_gb) != (ModelOptions(model=loading.model), SettingOptions(), None):
            terminal.say(
                "The server is already running, so of these flags only --model counts. --port 0 starts another."
            )
        with sharing(port), start(_on_running_server(url, key, loading.model)) as process:
            status = process.wait()
    else:
        gigabytes = DISK_CACHE_GB if disk_cache_gb is None else disk_cache_gb
        status = _serve(start, ServedModelOptions(**vars(loading), disk_cache_gb=gigabytes), settings, port, key)
    raise typer.Exit(status)


def _on_running_server(url: str, key: str | None, wanted: str | None) -> Endpoint:
    """The model is loaded first, since only then is its context known."""
    from edgespec.models.loading.presets import lasting_name
    from edgespec.server.models import public_name

    name = public_name(lasting_name(wanted)) if wanted else ""
    terminal.status("Loading")
    model = ask(url, "/api/generate", {"model": name}, key=key)["model"]
    if name and model.lower() != name.lower():
        raise InputError(
            f"The server at {url} does not have {wanted}. Get it with `edgespec models pull`, "
            "or start another server for it with --port 0."
        )
    return _endpoint(url, key, model, ask(url, "/api/show", {"model": model}, key=key))


def _endpoint(url: str, key: str | None, model: str, shown: dict[str, Any]) -> Endpoint:
    context, capabilities = shown["details"]["context_length"], shown["capabilities"]
    if "completion" not in capabilities:
        raise InputError(f"{model} is not a language model. Name one with --model.")
    return Endpoint(url=url, key=key or private_key(), model=model, context=context, capabilities=capabilities)


def _serve(start: Start, loading: ServedModelOptions, settings: SettingOptions, port: int, key: str | None) -> int:
    """Serve while the agent runs, and return its status. The server is in this process, so it is never left behind."""
    given = settings.given()
    _require_free(port)
    from edgespec.server.dialects.ollama_models import Card
    from edgespec.server.server import Server

    with closing(edgespec.ModelPool()) as pool:
        loading.load(pool, remember=True)
        card, path = Card.read(pool, pool.model), log_path("launch")
        with Server(pool, port=port, api_key=key, log=terminal.say, **given) as server:
            terminal.say(f"Started a server, which logs to {path}.\n{disk_cache_notice(loading.disk_cache_gb or 0)}")
            endpoint = _endpoint(server.url, key, card.name, vars(card))
            with start(endpoint) as process, closing(Log(path)) as log:
                server.run(_end_of_agents(process, int(server.url.rpartition(":")[2]), log))
    return process.wait()


def _require_free(port: int) -> None:
    try:
        listen(HOST, port).close()
    except InputError:
        if port not in range(1024, 2**16):
            raise
        raise InputError(
            f"Port {port} is held by another program. Choose another --port; 0 takes a free one."
        ) from None


def _start(
    agent: Agent, program: str, arguments: list[str], endpoint: Endpoint
) -> AbstractContextManager[AgentProcess]:
    model, title = endpoint.model, agent.title
    terminal.say(f"{title} gets {model} at {endpoint.url}, with a context of {endpoint.context:,} tokens.")
    if endpoint.context < agent.least_context:
        terminal.say(
            f"Warning: {title} needs a context of about {agent.least_context:,} tokens or more. See --context."
        )
    if agent.calls_tools and "tools" not in endpoint.capabilities:
        terminal.say(f"Warning: {model} was not trained to call tools. `edgespec models` shows which models were.")
    return running(agent, program, endpoint, arguments)


def _end_of_agents(process: AgentProcess, port: int, log: Log) -> threading.Event:
    """Set when this agent has ended, and so has any other that was launched on its server."""
    ended = threading.Event()

    def wait() -> None:
        try:
            process.wait()
            if not process.should_exit.is_set() and is_shared(port):
                log.close()
                terminal.say("Another agent uses the server, which stays until that one ends. Ctrl-C stops it.")
                while is_shared(port) and not process.should_exit.wait(_POLL_SECONDS):
                    pass
        finally:
            ended.set()

    threading.Thread(target=wait, name="edgespec-agent", daemon=True).start()
    return ended
