"""Loading a model, and everything that a loaded one can be asked."""

import contextlib
import math
import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

import mlx.core as mx

from edgespec.chat.chat import Chat
from edgespec.chat.formats.json_form import conversation_from_dict
from edgespec.chat.items import Item
from edgespec.chat.mcp.approval import Approve
from edgespec.chat.messages import Conversation
from edgespec.chat.prompt_requests import item_request, thinks_unasked
from edgespec.chat.search.searcher import Searcher
from edgespec.chat.tools.functions import MAX_TOOL_ROUNDS, Tools
from edgespec.closing import Closing
from edgespec.drafters.choosing import DraftChoice, listed
from edgespec.errors import EdgespecError, InputError, StateError, UsageError
from edgespec.models.control import listed_vectors
from edgespec.models.loading.presets import lasting_name, target_and_bits
from edgespec.models.loading.progress import Report, ignore
from edgespec.models.model import Model, check_bits, load_model
from edgespec.models.tokenizer import TooLongError
from edgespec.session.batches import in_order
from edgespec.session.engine import Engine
from edgespec.session.handles.beams import beam_search
from edgespec.session.handles.handle import SequenceHandle, restore
from edgespec.session.handles.sequence import Sequence, advance_sequences
from edgespec.session.recommended import recommended_settings
from edgespec.session.request import RawPrompt, Request, check_ids, raw_request
from edgespec.session.results import Activity, Beam, Chunk, Reply
from edgespec.session.saving.state_file import read_state
from edgespec.session.scheduling.jobs import Job, OutputQueue
from edgespec.session.scheduling.worker import Owner
from edgespec.session.settings import Settings, SettingsArguments

Options = dict[str, Any]  # arguments of `load`


class LoadArguments(TypedDict, total=False):
    """The options of `load` as keyword arguments, so that editors complete and check them."""

    draft: DraftChoice
    bits: int | None
    draft_bits: int | None
    kv_bits: int | None
    adapter: str | os.PathLike[str] | None
    control_vectors: Iterable[object] | None
    context: int | None
    prefix_cache_bytes: int | None
    disk_cache_gb: float | None
    wire_memory: bool
    exact: bool | None
    distributed: bool


class RequestArguments(SettingsArguments, total=False):
    """What can be set for all the requests of `Session.generate`."""

    raw: bool
    system: str | None


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    draft: DraftChoice = "auto",
    bits: int | None = None,
    draft_bits: int | None = None,
    kv_bits: int | None = None,
    adapter: str | os.PathLike[str] | None = None,
    control_vectors: Iterable[object] | None = None,
    progress: Report | None = None,
    context: int | None = None,
    prefix_cache_bytes: int | None = None,
    disk_cache_gb: float | None = None,
    wire_memory: bool = False,
    exact: bool | None = None,
    distributed: bool = False,
) -> "Session":
    """Load a target, by Hub id, folder or GGUF file, and its drafters.

    With `distributed`, its layers are split over the ranks that `mlx.launch` started. Only rank 0 gets a session: the
    others work for it until that is closed, and then raise SystemExit.
    """
    Owner.of_mlx()  # which refuses a forked child
    of_model: Options = {"kv_bits": kv_bits, "adapter": adapter, "control_vectors": control_vectors, "exact": exact}
    of_session: Options = {"context": context, "prefix_cache_bytes": prefix_cache_bytes, "wire_memory": wire_memory}
    of_session["disk_cache_gb"] = disk_cache_gb
    others: Options = {"bits": bits, "draft": draft, "draft_bits": draft_bits, "distributed": distributed}
    options = checked_options(of_model | of_session | others)
    name, bits = target_and_bits(model, bits)
    of_model = {key: options[key] for key in (*of_model, "context")}
    if distributed:
        from edgespec.models.split.loading import load_split

        target = load_split(name, bits=bits, wire_memory=wire_memory, progress=progress or ignore, **of_model)
    else:
        target = load_model(name, bits=bits, progress=progress or ignore, **of_model)
    target.name = lasting_name(name)  # a GGUF has its tag once it is on disk
    session = Session(target, **of_session)
    session.options = options
    try:
        session.set_draft(draft, draft_bits=draft_bits, progress=progress)
    except BaseException:
        session.close()
        raise
    return session


class Session(Closing):
    """A loaded target and its drafters. `load` makes one, which belongs to the thread that called it."""

    def __init__(
        self,
        model: Model,
        *,
        context: int | None = None,
        prefix_cache_bytes: int | None = None,
        disk_cache_gb: float | None = None,
        wire_memory: bool = False,
    ) -> None:
        self._engine = Engine(
            model,
            context=context,
            prefix_cache_bytes=prefix_cache_bytes,
            disk_cache_bytes=int((disk_cache_gb or 0) * 1e9),
            wire_memory=wire_memory,
        )
        self.searcher = Searcher()  # of its chats' long files
        self._split = model.split
        self.model = model.name
        self.options: Options = {}  # with which `load` makes the same session again
        self.backend = model.backend.name
        self.exact = model.exact
        self.sees = model.vision is not None
        self.context_length = model.context_length

    # From any thread

    @property
    def closed(self) -> bool:
        """Whether the model has been freed."""
        return self._engine.closed

    @property
    def busy(self) -> bool:
        """Whether any submitted request waits or runs."""
        with contextlib.suppress(UsageError):  # another thread has just closed it
            return self._engine.busy
        return False

    @property
    def weight_bytes(self) -> int:
        """The memory that the target's and the drafters' weights hold."""
        return self._engine.weight_bytes

    @property
    def drafters(self) -> tuple[str, ...]:
        """The names of those in use, as `Stats.drafters` and `Chunk.source` give them."""
        return () if self.closed else tuple(self._engine.scheduler.drafters)

    @property
    def memory_bytes(self) -> int:
        """What MLX holds for the whole process: every model's weights and caches."""
        return mx.get_active_memory()

    @property
    def activity(self) -> Activity:
        """How many submitted requests run, wait or are paused now, and the memory in use."""
        return self._engine.scheduler.activity

    @property
    def failure(self) -> EdgespecError | None:
        """Why a split model can answer no more, once a rank is lost. None until then, and for any other model."""
        return self._split.failure if self._split else None

    @property
    def recommended_settings(self) -> Settings:
        """The sampling settings that the model's authors ship with it."""
        return recommended_settings(self._model)

    @property
    def thinks(self) -> bool | None:
        """Whether it thinks when the setting `think` is left out. None if it cannot think."""
        return thinks_unasked(self._model)

    def encode(self, text: str, *, start: bool = False) -> list[int]:
        """The token ids of a text. With `start` they begin as the model expects a document to, as with a BOS token."""
        return self._model.tokenizer.encode(text, start=start)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of token ids. One that is not this model's raises `InputError`."""
        ids = tuple(tokens)
        check_ids(ids, self._model)
        return self._model.tokenizer.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, in UTF-8. That may be only part of a character."""
        check_ids((token,), self._model)
        return self._model.tokenizer.token_bytes(token)

    def submit(
        self,
        request: Item,
        *,
        raw: bool = False,
        system: str | None = None,
        scope: str = "",
        **settings: Unpack[SettingsArguments],
    ) -> Job:
        """Queue one request, as `generate` takes them. One that is refused raises here."""
        made = item_request(self._model, request, Settings().replace(**settings), raw=raw, system=system)
        return self._engine.submit(OutputQueue(replace(made, scope=scope)))

    def count_tokens(
        self, request: Item, *, raw: bool = False, system: str | None = None, **settings: Unpack[SettingsArguments]
    ) -> int:
        """The length of a request's prompt, even if it does not fit. One far too long is counted only in part."""
        try:
            made = item_request(self._model, request, Settings().replace(**settings), raw=raw, system=system)
        except TooLongError as error:
            if error.tokens:
                return error.tokens
            raise
        return len(made.prompt)

    # From the thread that loaded it

    def chat(
        self,
        conversation: Conversation | None = None,
        *,
        system: str | None = None,
        tools: Tools | None = None,
        max_tool_rounds: int = MAX_TOOL_ROUNDS,
        allow_tools: Collection[str] = (),
        approve: Approve | None = None,
        **settings: Unpack[SettingsArguments],
    ) -> Chat:
        """A new chat, or one that carries on a conversation."""
        self._engine.check_usable()
        if not isinstance(conversation, Conversation | None):
            raise InputError("chat takes a Conversation. To set a system prompt, write chat(system=...).")
        begun = replace(conversation or Conversation(), history=None)
        system = begun.system if system is None else system
        _check_count("max_tool_rounds", max_tool_rounds, least=0)
        begun = replace(begun, system=system, settings=begun.settings.replace(**settings))
        chat = Chat(self._engine, begun, self.searcher)
        chat.max_tool_rounds, chat.allow_tools, chat.approve = max_tool_rounds, allow_tools, approve
        if tools is not None:
            chat.tools = tools
        return chat

    def resume(self, path: str | os.PathLike[str]) -> Chat:
        """The chat in a state file. With its caches, its next reply reads only the new message."""
        file = read_state(path)
        if file.record.get("kind") != "chat":
            raise StateError(f"{path} holds a bare sequence, not a chat. Open it with Session.resume_sequence.")
        chat = self.chat(conversation_from_dict(file.record.get("conversation")))
        chat.use_caches(file)
        return chat

    @overload
    def generate(
        self, requests: Iterable[Item], *, return_errors: Literal[False] = False, **options: Unpack[RequestArguments]
    ) -> Generator[Reply, None, None]: ...

    @overload
    def generate(
        self, requests: Iterable[Item], *, return_errors: bool, **options: Unpack[RequestArguments]
    ) -> Generator[Reply | EdgespecError, None, None]: ...

    def generate(
        self,
        requests: Iterable[Item],
        *,
        raw: bool = False,
        system: str | None = None,
        return_errors: bool = False,
        **settings: Unpack[SettingsArguments],
    ) -> Generator[Reply | EdgespecError, None, None]:
        """Yield a reply to each request, in order. One that fails raises in its turn, or is yielded as its error."""
        self._engine.check_usable()
        if isinstance(requests, str | Mapping):
            raise InputError("generate takes a list of prompts. For one, write generate([prompt]).")
        made = self._requests(iter(requests), Settings().replace(**settings), raw, system)
        return _numbered(in_order(self._engine, made), return_errors)

    def beam_search(
        self,
        prompt: Item,
        *,
        beams: int,
        raw: bool = False,
        system: str | None = None,
        **settings: Unpack[SettingsArguments],
    ) -> list[Beam]:
        """The `beams` likeliest replies that were found, best first. Sampling settings play no part."""
        request = item_request(self._model, prompt, Settings().replace(**settings), raw=raw, system=system)
        return beam_search(self._engine, request, beams)

    def sequence(self, prompt: RawPrompt, **settings: Unpack[SettingsArguments]) -> Sequence:
        """A sequence that continues text or token ids, with no chat template."""
        request = raw_request(self._model, prompt, Settings().replace(**settings))
        return Sequence(SequenceHandle.start(self._engine, request))

    def resume_sequence(self, path: str | os.PathLike[str]) -> Sequence:
        """The sequence in a state file that `Sequence.save` wrote, ready to go on."""
        file = read_state(path)
        if file.record.get("kind") != "sequence":
            raise StateError(f"{path} holds a chat, not a bare sequence. Open it with Session.resume.")
        if handle := restore(self._engine, file):
            return Sequence(handle)
        raise StateError(f"{path} holds no token ids.")

    def advance(self, sequences: Iterable[Sequence]) -> list[list[Chunk]]:
        """Run one round for all, and give each one's chunks: none if paused or finished, and no token in prefill."""
        return advance_sequences(self._engine, sequences)

    def set_draft(self, draft: DraftChoice, *, draft_bits: int | None = None, progress: Report | None = None) -> None:
        """Change drafters. The target's caches are kept, and if loading fails so are the old drafters."""
        self._engine.set_draft(draft, draft_bits, progress or ignore)
        self.context_length = self._model.context_length
        self.options = self.options | {"draft": listed(draft), "draft_bits": draft_bits}

    def close(self) -> None:
        """Free the weights and caches. Calling it again does nothing."""
        self._engine.close()
        self.searcher.close()

    @property
    def _model(self) -> Model:
        return self._engine.model

    def _requests(
        self, items: Iterator[Item], settings: Settings, raw: bool, system: str | None
    ) -> Iterator[Request | InputError]:
        for item in items:
            try:
                yield item_request(self._model, item, settings, raw=raw, system=system)
            except InputError as error:
                yield error


def checked_options(options: Options) -> Options:
    """The options of `load`, each in one spelling. Any that no model could take is refused, before the long wait."""
    for name in ("bits", "draft_bits", "kv_bits"):
        check_bits(name, options[name])
    for name, least in (("context", 2), ("prefix_cache_bytes", 0)):
        if options[name] is not None:
            _check_count(name, options[name], least=least)
    gigabytes = options["disk_cache_gb"]
    if gigabytes is not None and not (isinstance(gigabytes, int | float) and 0 <= gigabytes * 1e9 < math.inf):
        raise InputError(f"disk_cache_gb must be a number of at least 0, not {gigabytes!r}.")
    if not isinstance(options["exact"], bool | None):
        raise InputError(f"exact must be True, False or None, not {options['exact']!r}.")
    adapter = None if options["adapter"] is None else lasting_name(os.fspath(options["adapter"]))
    vectors = listed_vectors(options["control_vectors"])
    return options | {"adapter": adapter, "control_vectors": vectors, "draft": listed(options["draft"])}


def _check_count(name: str, value: object, *, least: int) -> None:
    if not (isinstance(value, int) and value >= least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _numbered(
    results: Generator[Reply | Exception, None, None], return_errors: bool
) -> Generator[Reply | EdgespecError, None, None]:
    with contextlib.closing(results):
        for number, result in enumerate(results, 1):
            if isinstance(result, Reply) or (return_errors and isinstance(result, EdgespecError)):
                yield result
            elif return_errors:
                yield EdgespecError(f"{type(result).__name__}: {result}")
            elif isinstance(result, EdgespecError) and number > 1:
                result.args = (f"Request {number}: {result}",)
                raise result
            else:
                result.add_note(f"In request {number}.")
                raise result
