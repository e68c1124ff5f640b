"""The flags that several commands share. A command takes a group of them as one parameter, under `@grouped`."""

import functools
import inspect
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import edgespec
from edgespec.cli import collector, ranks, terminal
from edgespec.errors import InputError

_CHOSEN_WITH_MODEL = ("kv_bits", "adapter", "control_vectors", "context")  # as by a chat, which only rank 0 reads


def flag(metavar: str | None, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as flags, and hand the command the dataclass."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flags = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flags}
    return run


Context = Annotated[int | None, flag("N", "Most tokens in a sequence. Default: the model's, or what fits.")]
Exact = Annotated[
    bool | None,
    flag(
        None,
        "Keep the tokens the same with any drafter or batch. Default: if it costs under 10%.",
        "--exact/--no-exact",
    ),
]


@dataclass(frozen=True)
class ModelOptions:
    """What to load."""

    model: Annotated[
        str | None, flag("ID", "Hub id, name, folder or GGUF. Default: the last used, else a preset.", "--model", "-m")
    ] = None
    bits: Annotated[int | None, flag("3|4|5|6|8", "Quantize. Default: as stored, or as the preset says.")] = None
    draft: Annotated[
        list[str] | None,
        flag("NAME", "auto (default), none, ngram, mtp, or a model, as for -m. Repeats.", "--draft", "--draft-model"),
    ] = None
    draft_bits: Annotated[int | None, flag("3|4|5|6|8", "Quantize the drafter while loading.")] = None
    kv_bits: Annotated[int | None, flag("4|8", "Quantize the cache of full-attention layers.")] = None
    context: Context = None
    adapter: Annotated[str | None, flag("FOLDER", "A LoRA adapter from mlx-lm.", "--adapter", "--adapter-path")] = None
    exact: Exact = None
    control_vectors: Annotated[
        list[str] | None, flag("FILE[:SCALE]", "Steer with a GGUF control vector. Repeats.", "--control-vector")
    ] = None
    control_vector_layers: Annotated[str | None, flag("A-B", "Apply them to these layers only, counted from 0.")] = None
    prefix_cache_gb: Annotated[
        float | None, flag("GB", "Memory for prompts kept for reuse; 0 for none. Default: whatever is free.")
    ] = None
    wire_memory: Annotated[
        bool,
        flag(None, "Keep macOS from paging the weights in a reply. Default: off.", "--wire-memory/--no-wire-memory"),
    ] = False
    distributed: Annotated[
        bool, flag(None, "Split the model over the ranks that mlx.launch started.", "--distributed")
    ] = False

    def arguments(self) -> dict[str, Any]:
        """Those of `edgespec.load`."""
        arguments: dict[str, Any] = vars(self) | {"draft": self.draft or ["auto"]}
        if (gigabytes := arguments.pop("prefix_cache_gb")) is not None:
            _check_gigabytes("--prefix-cache-gb", gigabytes)
            arguments["prefix_cache_bytes"] = int(gigabytes * 1e9)
        arguments["control_vectors"] = _vectors(self.control_vectors, arguments.pop("control_vector_layers"))
        return arguments

    def load(self, pool: "edgespec.ModelPool | None" = None, *, remember: bool = False) -> "edgespec.Session":
        """Load the session, showing its progress. With `remember`, a model that is not split becomes the default."""
        arguments = self.arguments()
        if self.distributed:
            ranks.announce(self.model, self.bits, **{name: vars(self)[name] for name in _CHOSEN_WITH_MODEL})
        with terminal.loading() as progress:
            load = (pool or edgespec).load  # which imports all that it needs
            collector.resume()
            session = load(**arguments, progress=progress)
        if remember and not self.distributed:
            edgespec.set_default_model(session.model)
        return session

    def on_first_rank(self) -> AbstractContextManager[None]:
        """Around a whole command. With --distributed, later ranks never enter it: they only follow, and then exit."""
        return ranks.joined(lambda chosen: self.following(**chosen).load()) if self.distributed else nullcontext()

    def require_one_machine(self, command: str) -> None:
        if self.distributed:
            raise InputError(f"`{command}` cannot start ranks. Run `edgespec serve --distributed` under mlx.launch.")

    def following(self, model: str = "", **saved: Any) -> "ModelOptions":
        """With what a saved chat was loaded with as the defaults, unless another model was asked for."""
        from edgespec.models.loading.presets import lasting_name

        if not model or (self.model is not None and lasting_name(self.model) != lasting_name(model)):
            return self
        return replace(self, model=model, **{name: value for name, value in saved.items() if vars(self)[name] is None})


@dataclass(frozen=True)
class ServedModelOptions(ModelOptions):
    """What a server loads. Other commands keep no prompts on disk, where a deleted chat would live on."""

    disk_cache_gb: Annotated[
        float | None, flag("GB", "Keep prompts on disk too, for reuse after a restart. Default: none are written.")
    ] = None

    def __post_init__(self) -> None:
        _check_gigabytes("--disk-cache-gb", self.disk_cache_gb or 0)


def _check_gigabytes(name: str, gigabytes: float) -> None:
    if not 0 <= gigabytes * 1e9 < math.inf:
        raise InputError(f"{name} must be a number of at least 0, not {gigabytes}.")


def _vectors(given: Sequence[Any] | None, layers: str | None) -> list[tuple[Any, ...]]:
    """Each is the text of a flag, or else the (path, scale, layers) that a saved chat was made with."""
    vectors = [_vector(each) if isinstance(each, str) else each for each in given or ()]
    if layers is None:
        return vectors
    if not vectors:
        raise InputError("--control-vector-layers needs a --control-vector.")
    if not (bounds := re.fullmatch(r"(\d{1,6})-(\d{1,6})", layers)):
        raise InputError(f"--control-vector-layers takes a range such as 10-20, not {layers!r}.")
    return [(*vector[:2], (int(bounds[1]), int(bounds[2]))) for vector in vectors]


def _vector(text: str) -> tuple[str, float]:
    path, _, scale = text.rpartition(":")
    try:
        return (path, float(scale)) if path else (text, 1.0)
    except ValueError:  # the colon is part of the name
        return text, 1.0


@dataclass(frozen=True)
class SettingOptions:
    """Flags for the fields of `Settings`. None means that it was not given."""

    max_tokens: Annotated[int | None, flag("N", "End the reply after N tokens.")] = None
    min_tokens: Annotated[int | None, flag("N", "Allow no end token before N tokens.")] = None
    stop: Annotated[list[str] | None, flag("TEXT", "End the reply at this text. Repeats.")] = None
    stop_tokens: Annotated[list[str] | None, flag("ID,ID", "End the reply at these token ids. Repeats.")] = None

    think: Annotated[
        bool | None,
        flag(None, "Whether to think first. Default: as the preset or template says.", "--think/--no-think"),
    ] = None
    think_budget: Annotated[int | None, flag("N", "Close the thinking after N tokens, and answer.")] = None
    template_args: Annotated[
        str | None, flag("JSON", "Variables for the chat template.", "--template-args", "--chat-template-config")
    ] = None
    schema: Annotated[str | None, flag("FILE|JSON", "A JSON Schema that the answer must match; {} for any JSON.")] = (
        None
    )
    regex: Annotated[str | None, flag("PATTERN", "A regular expression that the answer must match.")] = None

    temperature: Annotated[float | None, flag("T", "Sampling temperature; 0 is greedy.", "--temp", "--temperature")] = (
        None
    )
    top_k: Annotated[int | None, flag("K", "Sample from the best K tokens.")] = None
    top_p: Annotated[float | None, flag("P", "Sample from the best tokens whose mass reaches P.")] = None
    min_p: Annotated[float | None, flag("P", "Drop tokens less than P times as likely as the best.")] = None
    seed: Annotated[int | None, flag("N", "Make sampling repeatable.")] = None
    top_p_decay: Annotated[float | None, flag("X", "Multiply top-p by X after each token.")] = None
    top_p_floor: Annotated[float | None, flag("P", "The least that top-p decays to.")] = None
    top_p_reset: Annotated[int | None, flag("ID", "The token that undoes the decay.")] = None

    repetition_penalty: Annotated[float | None, flag("X", "Weaken tokens seen in prompt or reply by this factor.")] = (
        None
    )
    presence_penalty: Annotated[float | None, flag("X", "Subtract X from tokens seen in the reply.")] = None
    frequency_penalty: Annotated[float | None, flag("X", "Subtract X for each time that a token was seen.")] = None
    penalty_window: Annotated[int | None, flag("N", "Penalize only the last N tokens.")] = None
    no_repeat_ngram: Annotated[int | None, flag("N", "Never repeat a run of N tokens.")] = None
    logit_bias: Annotated[list[str] | None, flag("ID=X", "Add X to a token's logit; -inf bans it. Repeats.")] = None

    strategy: Annotated[str | None, flag("NAME", "How to verify: target_match (default), greedy or topp (lossy).")] = (
        None
    )
    verify_window: Annotated[int | None, flag("N", "The window of the topp strategy.")] = None
    draft_tokens: Annotated[
        int | None,
        flag("N", "Always draft up to N. Default: chosen each round.", "--draft-tokens", "--num-draft-tokens"),
    ] = None
    min_draft_tokens: Annotated[int | None, flag("N", "Drop a draft shorter than N.")] = None
    min_confidence: Annotated[float | None, flag("P", "Cut a draft at its first token less likely than P.")] = None
    prediction: Annotated[str | None, flag("TEXT", "Text that the reply should resemble, to draft from.")] = None

    image_tiles: Annotated[int | None, flag("N", "Look at each picture in at most N tiles. Fewer are faster.")] = None

    def given(self) -> dict[str, Any]:
        """The settings that were given, checked, so that a mistake costs no load."""
        from edgespec.session.grammars import check_answer_grammar

        given = {name: value for name, value in vars(self).items() if value is not None}
        try:
            if self.stop_tokens:
                given["stop_tokens"] = [[int(token) for token in run.split(",")] for run in self.stop_tokens]
        except ValueError:
            raise InputError(
                f"--stop-tokens takes ids such as 13,198, not {' '.join(self.stop_tokens or ())!r}."
            ) from None
        try:
            if self.logit_bias:
                given["logit_bias"] = {
                    int(id): float(bias) for id, bias in (pair.split("=") for pair in self.logit_bias)
                }
        except ValueError:
            raise InputError(
                f"--logit-bias takes pairs such as 13=-2.5, not {' '.join(self.logit_bias or ())!r}."
            ) from None
        if self.schema is not None:
            given["schema"] = _schema(self.schema)
        check_answer_grammar(edgespec.Settings(**given))
        return given


def _schema(given: str) -> Any:
    """JSON or a file's name. Taken for a schema, OpenAI's wrapper around one would allow any answer."""
    is_json = given.lstrip().startswith("{")
    text = given if is_json else edgespec.read_text(given).rstrip("\x1a")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The schema {'' if is_json else f'in {given} '}is not JSON ({error}).") from None
    match value:
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)} if "properties" not in value:
            return schema
    return text


@dataclass(frozen=True)
class JsonSettingOptions(SettingOptions):
    """With the settings that show only in JSON."""

    logprobs: Annotated[int | None, flag("N", "In JSON, each token's log-probability and the best N.")] = None
    filtered_logprobs: Annotated[bool | None, flag(None, "Take those after the filters.", "--filtered-logprobs")] = None


Images = Annotated[list[Path] | None, flag("FILE", "Show the model this picture. Repeats.", "--image")]
System = Annotated[str | None, flag("TEXT", "A system prompt.", "--system", "--system-prompt", "-s")]
Files = Annotated[list[Path] | None, flag("FILE", "Attach a document, a folder or a picture. Repeats.", "--file", "-f")]
Quiet = Annotated[bool, flag(None, "Print only the answer, and errors.", "--quiet", "-q")]
ToolsFile = Annotated[
    Path | None, flag("FILE", "JSON definitions of tools. Calls are shown, and never run.", "--tools")
]
McpFile = Annotated[
    Path | None, flag("FILE", "Run the tools of these servers, in mcpServers JSON, asking first.", "--mcp")
]
AllowedTools = Annotated[
    list[str] | None, flag("NAME", "Run this tool unasked: TOOL, SERVER/TOOL or SERVER/*. Repeats.", "--allow-tool")
]
Json = Annotated[bool, flag(None, "Print JSON.", "--json")]
