"""A conversation that a model answers, with a cache that follows it through edits."""

import contextlib
import datetime
import itertools
import os
import weakref
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import replace
from threading import Event
from typing import Any, Unpack

from edgespec.chat.attachments import Files
from edgespec.chat.excerpts import Excerpts
from edgespec.chat.formats.json_form import conversation_to_dict
from edgespec.chat.items import user_message
from edgespec.chat.long_files import Excerpter, Step
from edgespec.chat.mcp.approval import Approve
from edgespec.chat.messages import Conversation, Message, Tool, ToolChoice
from edgespec.chat.prompt_requests import files_to_search, next_request
from edgespec.chat.reading_ahead import ReadAhead
from edgespec.chat.replaying import replay
from edgespec.chat.search.searcher import Searcher
from edgespec.chat.streams import cut_short, extended, last_reply, opening_message, stopped_early
from edgespec.chat.tools.definitions import take_choice
from edgespec.chat.tools.functions import MAX_TOOL_ROUNDS, Function, Tools, described, result_text, run
from edgespec.chat.tools.server_calls import Caller
from edgespec.chat.tools.server_tools import ServerTool
from edgespec.closing import Closing
from edgespec.errors import InputError, UsageError
from edgespec.interrupts import uninterrupted
from edgespec.notices import notice
from edgespec.pictures import Sources
from edgespec.session.engine import Engine
from edgespec.session.handles.handle import SequenceHandle, Stream, restore
from edgespec.session.results import Chunk, Comparison, Reply, Stats
from edgespec.session.saving.sequence_file import save_state
from edgespec.session.saving.state_file import read_state
from edgespec.session.settings import Settings, SettingsArguments


class ReplyArguments(SettingsArguments, total=False):
    """What can be set for one reply of a chat."""

    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    whole: bool | None  # read files that are too long for the context in parts, and not only what matches


class Chat(Closing):
    """A conversation with one model, whose KV cache follows it through edits. `Session.chat` makes one."""

    def __init__(self, engine: Engine, conversation: Conversation, searcher: Searcher) -> None:
        self.on_change: Callable[[Conversation], None] | None = None  # set by the library that tracks it
        self.max_tool_rounds = MAX_TOOL_ROUNDS
        self.batched = False  # whether its replies share rounds with those of other such chats, and go on unread
        self.allow_tools: Collection[str] = ()  # the tools of MCP servers that run unasked
        self.approve: Approve | None = None  # asked about each call of any other
        self._scope = ""
        self._functions: dict[str, Function | ServerTool] = {}
        self._engine = engine
        self._conversation = conversation
        self._sequence: SequenceHandle | None = None
        self._excerpter = Excerpter(engine, searcher)
        self._reading: weakref.ref[Stream] | None = None  # the stream of a reply that first reads long files
        self._ahead = ReadAhead(engine, self._excerpter)
        self._view_notice = ""  # the last one given, so that it is not repeated at each reply

    @property
    def conversation(self) -> Conversation:
        """The whole record, with no caches. It is frozen, so each change gives a new one."""
        return self._conversation

    @property
    def messages(self) -> tuple[Message, ...]:
        """Every turn but the system prompt, with the reply that is streaming as the last."""
        return self._conversation.messages

    @property
    def system(self) -> str | None:
        """The system prompt, or None for the model's own. It can be assigned at any point."""
        return self._conversation.system

    @system.setter
    def system(self, text: str | None) -> None:
        self._change(system=text)

    @property
    def title(self) -> str:
        """The name under which a library lists the chat, or "" if it has none yet. It can be assigned."""
        return self._conversation.title

    @title.setter
    def title(self, text: str) -> None:
        self._change(title=text)

    @property
    def settings(self) -> Settings:
        """The defaults of each reply, which a call's own settings go over. They can be assigned."""
        return self._conversation.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._change(settings=settings)

    @property
    def tools(self) -> tuple[Tool, ...]:
        """What the model may call, as definitions in OpenAI's shape. Assign what `Session.chat` takes as `tools`."""
        return self._conversation.tools

    @tools.setter
    def tools(self, tools: Tools) -> None:
        definitions, self._functions = described(tools)
        served = tuple(name for name, tool in self._functions.items() if isinstance(tool, ServerTool))
        self._change(tools=definitions, served_tools=served)

    @property
    def embedder(self) -> str | None:
        """The model on disk by which long files are searched for meaning: a name, "auto" or None."""
        return self._excerpter.embedder

    @embedder.setter
    def embedder(self, name: str | None) -> None:
        self._excerpter.embedder = name

    @property
    def scope(self) -> str:
        """Chats and requests share cached prompts and n-grams only if this name is the same. It can be assigned."""
        return self._scope

    @scope.setter
    def scope(self, scope: str) -> None:
        self._scope = scope
        if sequence := self._live():
            sequence.state.move_to(scope)

    @property
    def context_tokens(self) -> int:
        """How many tokens the model now sees, or 0 while the chat has no cache."""
        return len(sequence.state.tokens) if (sequence := self._live()) else 0

    def stream(
        self,
        text: str,
        *,
        files: Files = (),
        images: Sources = (),
        cancel: Event | None = None,
        **settings: Unpack[ReplyArguments],
    ) -> Stream:
        """Add a user message, and yield the chunks of the reply."""
        self._end_stream()
        messages = (*self.messages, user_message(text, images, files))
        if messages[-1].images and self._engine.model.vision is None:
            self._change(messages=messages)  # `_answer` refuses the message, which is kept for a model that can see
        return self._answer(messages, settings, cancel)

    def send(
        self,
        text: str,
        *,
        files: Files = (),
        images: Sources = (),
        cancel: Event | None = None,
        **settings: Unpack[ReplyArguments],
    ) -> Reply:
        """Add a user message, and wait for the reply. If the model calls tools that are run, this is the last reply."""
        return last_reply(self.stream(text, files=files, images=images, cancel=cancel, **settings))

    def read_ahead(
        self, text: str = "", *, files: Files = (), images: Sources = (), **settings: Unpack[SettingsArguments]
    ) -> bool:
        """Prefill a little of a message that is still being written. Call it again, in idle time, while it is True."""
        self._engine.check_usable()
        return self._ahead.step(
            self._live(), self._viewed(self.messages), text, files, images, dict(settings), self.scope
        )

    def add_result(self, call_id: str, result: object) -> None:
        """Give the result of one of the last reply's calls, as text or as a value for JSON."""
        self._end_stream()
        self._check_pending(call_id)
        self._change(messages=(*self.messages, Message("tool", result_text(result), tool_call_id=call_id)))

    def send_results(
        self, results: Mapping[str, object], *, cancel: Event | None = None, **settings: Unpack[ReplyArguments]
    ) -> Reply:
        """Give results by the ids of their calls, and return the reply to them."""
        for call_id in results:  # first, so that a refusal changes nothing
            self._check_pending(call_id)
        for call_id, result in results.items():
            self.add_result(call_id, result)
        return last_reply(self.continue_reply(cancel=cancel, **settings))

    def regenerate(self, *, cancel: Event | None = None, **settings: Unpack[ReplyArguments]) -> Stream:
        """Stream a new reply to the last user message, in place of what follows that."""
        self._end_stream()
        questions = [index for index, message in enumerate(self.messages) if message.role == "user"]
        if not questions:
            raise UsageError("There is no message to answer yet.")
        return self._answer(self.messages[: questions[-1] + 1], settings, cancel, earlier=self._conversation.excerpts)

    def edit(
        self,
        index: int,
        text: str,
        *,
        images: Sources | None = None,
        cancel: Event | None = None,
        **settings: Unpack[ReplyArguments],
    ) -> Stream:
        """Replace a user message, drop what follows it, and stream a reply. Without `images` it keeps its own."""
        self._end_stream()
        earlier = self.messages[: self._index(index, "user")]
        message = user_message(text, self.messages[index].images if images is None else images)
        return self._answer((*earlier, message), settings, cancel)

    def continue_reply(self, *, cancel: Event | None = None, **settings: Unpack[ReplyArguments]) -> Stream:
        """Stream more of the last reply, with its own settings and choice of tool: what it would have gone on to say.

        After the results of tools, stream the reply to those.
        """
        self._end_stream()
        if self.messages and self.messages[-1].role == "tool":
            if waiting := self._conversation.pending_calls:
                raise UsageError(f"The call to {waiting[0]['function']['name']} has no result yet. Add that first.")
            return self._answer(self.messages, settings, cancel)
        if len(self.messages) < 2 or self.messages[-1].role != "assistant":
            raise UsageError("There is no reply to continue.")
        return self._answer(self.messages[:-1], settings, cancel, begun=self.messages[-1])

    def branch(self, count: int | None = None) -> "Chat":
        """A new chat with the first `count` messages and a copy of the cache."""
        if count is not None and not 0 <= count <= len(self.messages):
            raise InputError(f"A branch keeps from 0 to {len(self.messages)} messages, not {count}.")
        messages = self.messages[:count]
        first = self._conversation.first_in_view if self._conversation.first_in_view < len(messages) else 0
        branch = Chat(
            self._engine, replace(self._conversation, messages=messages, first_in_view=first), self._excerpter.searcher
        )
        branch.embedder = self.embedder
        branch._functions, branch.max_tool_rounds, branch.scope = self._functions, self.max_tool_rounds, self.scope
        branch.allow_tools, branch.approve = self.allow_tools, self.approve
        if sequence := self._live():
            branch._sequence = sequence.fork()
        return branch

    def compare(self, index: int = -1, *, cancel: Event | None = None) -> Comparison:
        """Decode a reply again with no drafter."""
        self._end_stream()
        index = self._index(index, "assistant")
        before = self._viewed(self.messages[:index])
        return replay(self._engine, before, self.messages[index], self._live(), self.scope, cancel)

    def save(self, path: str | os.PathLike[str], *, caches: bool = True) -> None:
        """Write a state file for `Session.resume`. Without `caches` it is small, and is prefilled when resumed."""
        sequence = self._live()
        named = self._conversation
        if not named.model:
            named = replace(named, **self._engine.model.origin)
        record = {"kind": "chat", "conversation": conversation_to_dict(named)}
        save_state(path, record, sequence.require_idle("save") if sequence else None, caches=caches)

    def save_caches(self, path: str | os.PathLike[str]) -> None:
        """Write only what `use_caches` takes: a state file without the messages, whose files may be very long."""
        sequence = self._live()
        record = {"kind": "chat", "conversation": conversation_to_dict(Conversation(**self._engine.model.origin))}
        save_state(path, record, sequence.require_idle("save") if sequence else None, caches=True)

    def use_caches(self, path: str | os.PathLike[str]) -> None:
        """Take a state file's caches. The next reply uses as much of them as agrees with the messages."""
        self.close()
        try:
            self._sequence = restore(self._engine, read_state(path), self._conversation.pictures)
        except InputError as error:  # the messages are the record; the ids only save time
            notice(f"The conversation is read again: {error}")
        if sequence := self._live():
            sequence.state.move_to(self.scope)

    def close(self) -> None:
        """Hand the KV cache to the prefix cache. The chat stays usable, and reads again what is gone from there."""
        self._end_reading()
        if self._sequence:
            self._sequence.close()
        self._ahead.close()

    def _live(self) -> SequenceHandle | None:
        return self._sequence if self._sequence and not self._sequence.closed else None

    def _check_pending(self, call_id: str) -> None:
        if call_id not in [call["id"] for call in self._conversation.pending_calls]:
            raise InputError(f"No call with the id {call_id!r} is waiting for its result.")

    def _index(self, index: int, role: str) -> int:
        if not -len(self.messages) <= index < len(self.messages) or self.messages[index].role != role:
            raise InputError(f"Message {index} is not one of this chat's {role} messages.")
        return index % len(self.messages)

    @uninterrupted()
    def _change(self, **changes: Any) -> None:
        self._conversation = replace(self._conversation, **changes)
        if self.on_change:
            self.on_change(self._conversation)

    def _end_stream(self) -> None:
        self._engine.check_thread()
        self._end_reading()
        if self._sequence:
            self._sequence.end_stream()

    def _end_reading(self) -> None:
        if stream := self._reading and self._reading():
            self._engine.check_thread()
            stream.close()

    def _viewed(self, messages: tuple[Message, ...]) -> Conversation:
        """The conversation with these messages. Those that another model dropped come back into view."""
        first = self._conversation.first_in_view
        holds = self._conversation.model == self._engine.model.name and first < len(messages)
        date = self._conversation.date or datetime.date.today().isoformat()
        return replace(self._conversation, messages=messages, first_in_view=first if holds else 0, date=date)

    def _answer(
        self,
        messages: tuple[Message, ...],
        given: ReplyArguments,
        cancel: Event | None,
        begun: Message | None = None,
        earlier: Excerpts | None = None,
    ) -> Stream:
        """The `given` arguments go over the chat's settings, or over those of a reply that is `begun`.

        `earlier` is what the reply that this one replaces had of long files.
        """
        changes: dict[str, Any] = dict(given)
        if not isinstance(whole := changes.pop("whole", None), bool | None):
            raise InputError(f"whole must be true or false, not {whole!r}.")
        choice = take_choice(changes, self.tools, begun.tool_choice if begun else ToolChoice())
        settings = begun.settings if begun and begun.settings else self.settings
        settings = settings.replace(max_tokens=self.settings.max_tokens).replace(**changes)
        repeats = not begun and messages[: len(self.messages)] != self.messages  # an edit or a regeneration
        stream = self._reply(messages, settings, choice, cancel, begun, earlier, whole)
        later = ToolChoice(parallel=choice.parallel)  # a forced call holds for the first reply only
        return self._run_tools(stream, settings, later, cancel, repeats) if self._functions else stream

    def _run_tools(
        self, stream: Stream, settings: Settings, choice: ToolChoice, cancel: Event | None, repeats: bool
    ) -> Stream:
        """Yield a reply's chunks, run the tools that it calls, and reply to their results, until it calls none."""
        functions = self._functions
        run_by_caller = {tool["function"]["name"] for tool in self.tools} - functions.keys()
        caller = Caller(self._engine.model, self.allow_tools, self.approve, repeats, cancel or Event())
        for rounds in itertools.count():
            ended = None
            with contextlib.closing(stream):
                for chunk in stream:
                    ended = self.messages if chunk.reply and chunk.reply.finish_reason == "tool_calls" else None
                    yield chunk
            if ended is not self.messages:  # the reply called nothing, or the caller has changed the chat since
                return
            if rounds >= self.max_tool_rounds:
                notice(f"The model still calls tools after {rounds} rounds of them, so its last calls were not run.")
                return
            for call in self._conversation.pending_calls:
                if isinstance(tool := functions.get(call["function"]["name"]), ServerTool):
                    if not (yield from self._run_served(caller.run(call, tool))):
                        return
                elif call["function"]["name"] not in run_by_caller and not (cancel and cancel.is_set()):
                    self.add_result(call["id"], run(call, functions))
            if self._conversation.pending_calls:
                return
            stream = self._reply(self.messages, settings, choice, cancel)

    def _run_served(self, steps: Generator[Chunk | Message, None, None]) -> Generator[Chunk, None, bool]:
        """Yield a call's chunks, and keep the latest of its results. False if the caller changes the chat meanwhile."""
        before = expected = self.messages
        with contextlib.closing(steps):
            for step in steps:
                if isinstance(step, Message):
                    self._change(messages=(*before, step))
                    expected = self.messages
                else:
                    yield step
                if self.messages is not expected:
                    return False
        return True

    def _reply(
        self,
        messages: tuple[Message, ...],
        settings: Settings,
        choice: ToolChoice,
        cancel: Event | None,
        begun: Message | None = None,
        earlier: Excerpts | None = None,
        whole: bool | None = None,
    ) -> Stream:
        """A reply that first finds what it needs of any files that are too long for the context."""
        model, viewed = self._engine.model, self._viewed(messages)
        if begun and (begun.tokens or begun.content or begun.thinking or begun.tool_calls):
            return self._generate(messages, settings, choice, cancel, begun, begun.excerpts)
        if not (long := files_to_search(model, viewed, settings)):
            return self._generate(messages, settings, choice, cancel, begun, None)
        earlier = earlier or (begun.excerpts if begun else None) or viewed.excerpts
        whole = bool(earlier and earlier.whole) if whole is None else whole
        if self._excerpter.reusable(long, earlier, whole):
            return self._generate(messages, settings, choice, cancel, None, earlier)
        blank = replace(long.blank, whole=whole)
        request, _ = next_request(model, viewed, settings, choice, None, blank)  # any refusal comes before the wait
        steps = (
            self._excerpter.read(long, messages, earlier, settings, self.scope)
            if whole
            else self._excerpter.search(long, messages)
        )
        with uninterrupted():
            reply = replace(opening_message(model, request, choice, None), excerpts=blank)
            self._change(messages=(*messages, reply), first_in_view=viewed.first_in_view, **model.origin)
            stream = self._read_first(steps, request.settings, choice, cancel)
            self._reading = weakref.ref(stream)
            next(stream)  # a generator that has not begun would not clean up when it is closed
            return stream

    def _read_first(
        self, steps: Generator[Step, None, None], settings: Settings, choice: ToolChoice, cancel: Event | None
    ) -> Stream:
        """Keep the last message's excerpts in step with the reading, and then generate it."""
        end = stopped_early(settings)
        try:
            with contextlib.closing(steps):
                yield Chunk()
                for reading, excerpts in steps:
                    if excerpts != self.messages[-1].excerpts:
                        self._change(messages=(*self.messages[:-1], replace(self.messages[-1], excerpts=excerpts)))
                    yield Chunk(reading=reading)
                    if cancel and cancel.is_set():
                        break
            if not (cancel and cancel.is_set()):
                yield from self._generate(
                    self.messages[:-1], settings, choice, cancel, None, self.messages[-1].excerpts
                )
                return
        finally:
            if self.messages[-1].stats is None:
                self._change(messages=(*self.messages[:-1], extended(self.messages[-1], end)))
        yield end

    def _generate(
        self,
        messages: tuple[Message, ...],
        settings: Settings,
        choice: ToolChoice,
        cancel: Event | None,
        begun: Message | None,
        excerpts: Excerpts | None,
    ) -> Stream:
        model = self._engine.model
        request, viewed = next_request(model, self._viewed(messages), settings, choice, begun, excerpts)
        request = replace(request, scope=self.scope)
        if sequence := self._live():
            sequence.begin(request)
        else:
            sequence = self._sequence = SequenceHandle.start(self._engine, request)
        self._ahead.hand_to(sequence.state)
        reply = replace(opening_message(model, request, choice, begun), excerpts=excerpts)
        if (view_notice := replace(viewed, messages=(*messages, reply)).view_notice) not in ("", self._view_notice):
            notice(view_notice)
        self._view_notice = view_notice
        view = {"first_in_view": viewed.first_in_view, "kept_files": viewed.kept_files}
        with uninterrupted():
            self._change(messages=(*messages, reply), date=viewed.date, **view, **model.origin)
            return sequence.open_stream(self._follow(sequence, cancel, begun.stats if begun else None))

    def _follow(self, sequence: SequenceHandle, cancel: Event | None, earlier: Stats | None) -> Stream:
        """Keep the last message in step with the stream, however that ends."""
        opening, state = self.messages[-1], sequence.state
        try:
            with contextlib.closing(sequence.stream(cancel, batched=self.batched)) as chunks:
                yield Chunk()
                for chunk in chunks:
                    if chunk.token is not None or chunk.reply:
                        self._change(messages=(*self.messages[:-1], extended(self.messages[-1], chunk, earlier)))
                    yield chunk
        finally:
            if (message := self.messages[-1]).stats is None:
                ended = cut_short(message, opening, state.reply, earlier)
                self._change(messages=(*self.messages[:-1], ended))
