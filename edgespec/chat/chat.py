"""A conversation that a model answers, with a cache that follows it through edits."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from threading import Event
from typing import Any, Unpack

from edgespec.chat.attachments import Files
from edgespec.chat.excerpts import Excerpts
from edgespec.chat.fitting import fit_result
from edgespec.chat.formats.json_form import conversation_to_dict
from edgespec.chat.items import user_message
from edgespec.chat.mcp.approval import Approve
from edgespec.chat.messages import Conversation, Message, Tool, ToolChoice
from edgespec.chat.record import Record
from edgespec.chat.replaying import replay
from edgespec.chat.replies import Replier
from edgespec.chat.search.searcher import Searcher
from edgespec.chat.streams import last_reply
from edgespec.chat.tool_loop import ToolLoop
from edgespec.chat.tools.definitions import take_choice
from edgespec.chat.tools.functions import MAX_TOOL_ROUNDS, Function, Tools, described
from edgespec.chat.tools.server_calls import Caller
from edgespec.chat.tools.server_tools import ServerTool
from edgespec.closing import Closing
from edgespec.errors import InputError, UsageError
from edgespec.notices import notice
from edgespec.pictures import Sources
from edgespec.session.engine import Engine
from edgespec.session.handles.handle import Stream, restore
from edgespec.session.results import Comparison, Reply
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
        self.max_tool_rounds = MAX_TOOL_ROUNDS
        self.allow_tools: Collection[str] = ()  # the tools of MCP servers that run unasked
        self.approve: Approve | None = None  # asked about each call of any other
        self._functions: dict[str, Function | ServerTool] = {}
        self._repeats = True  # whether the last replies may replace others, which a stored chat does not say
        self._engine = engine
        self._record = Record(conversation)
        self._replier = Replier(engine, self._record, searcher)

    @property
    def conversation(self) -> Conversation:
        """The whole record, with no caches. It is frozen, so each change gives a new one."""
        return self._record.conversation

    @property
    def messages(self) -> tuple[Message, ...]:
        """Every turn but the system prompt, with the reply that is streaming as the last."""
        return self.conversation.messages

    @property
    def system(self) -> str | None:
        """The system prompt, or None for the model's own. It can be assigned at any point."""
        return self.conversation.system

    @system.setter
    def system(self, text: str | None) -> None:
        self._record.change(system=text)

    @property
    def title(self) -> str:
        """The name under which a library lists the chat, or "" if it has none yet. It can be assigned."""
        return self.conversation.title

    @title.setter
    def title(self, text: str) -> None:
        self._record.change(title=text)

    @property
    def settings(self) -> Settings:
        """The defaults of each reply, which a call's own settings go over. They can be assigned."""
        return self.conversation.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._record.change(settings=settings)

    @property
    def tools(self) -> tuple[Tool, ...]:
        """What the model may call, as definitions in OpenAI's shape. Assign what `Session.chat` takes as `tools`."""
        return self.conversation.tools

    @tools.setter
    def tools(self, tools: Tools) -> None:
        definitions, self._functions = described(tools)
        served = tuple(name for name, tool in self._functions.items() if isinstance(tool, ServerTool))
        self._record.change(tools=definitions, served_tools=served)

    @property
    def embedder(self) -> str | None:
        """The model on disk by which long files are searched for meaning: a name, "auto" or None."""
        return self._replier.excerpter.embedder

    @embedder.setter
    def embedder(self, name: str | None) -> None:
        self._replier.excerpter.embedder = name

    @property
    def scope(self) -> str:
        """Chats and requests share cached prompts and n-grams only if this name is the same. It can be assigned."""
        return self._replier.scope

    @scope.setter
    def scope(self, scope: str) -> None:
        self._replier.scope = scope
        if sequence := self._replier.live:
            sequence.state.move_to(scope)

    @property
    def batched(self) -> bool:
        """Whether reading its stream also decodes other batched chats, in the same rounds. It can be assigned."""
        return self._replier.batched

    @batched.setter
    def batched(self, batched: bool) -> None:
        self._replier.batched = batched

    @property
    def on_change(self) -> Callable[[Conversation], None] | None:
        """What is called with each new conversation. The library that tracks the chat sets it."""
        return self._record.on_change

    @on_change.setter
    def on_change(self, listener: Callable[[Conversation], None] | None) -> None:
        self._record.on_change = listener

    @property
    def context_tokens(self) -> int:
        """How many tokens the model now sees, or 0 while the chat has no cache."""
        return len(sequence.state.tokens) if (sequence := self._replier.live) else 0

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
        self._replier.end_stream()
        messages = (*self.messages, user_message(text, images, files))
        if messages[-1].images and self._engine.model.vision is None:
            self._record.change(messages=messages)  # `_answer` refuses it, but it is kept for a model that can see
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
        """Prefill a little of a message that is still being written. Call it again, in idle time, while it is True.

        It takes only memory that is free or in the prefix cache, and on a GPU needs room to copy the chat's KV cache.
        While submitted requests are open, it runs a round of those instead. It raises only `UsageError`: any other
        fault of the message is reported when that is sent.
        """
        self._engine.check_usable()
        before = self._replier.viewed(self.messages)
        return self._replier.ahead.step(self._replier.live, before, text, files, images, dict(settings), self.scope)

    def add_result(self, call_id: str, result: object) -> None:
        """Give the result of one of the last reply's calls, as text or as a value for JSON."""
        self._replier.end_stream()
        self._record.add_result(call_id, result)

    def send_results(
        self, results: Mapping[str, object], *, cancel: Event | None = None, **settings: Unpack[ReplyArguments]
    ) -> Reply:
        """Give results by the ids of their calls, and return the reply to them."""
        for call_id in results:  # first, so that a refusal changes nothing
            self._record.require_pending(call_id)
        for call_id, result in results.items():
            self.add_result(call_id, result)
        return last_reply(self.continue_reply(cancel=cancel, **settings))

    def regenerate(self, *, cancel: Event | None = None, **settings: Unpack[ReplyArguments]) -> Stream:
        """Stream a new reply to the last user message, in place of what follows that."""
        self._replier.end_stream()
        questions = [index for index, message in enumerate(self.messages) if message.role == "user"]
        if not questions:
            raise UsageError("There is no message to answer yet.")
        return self._answer(self.messages[: questions[-1] + 1], settings, cancel, earlier=self.conversation.excerpts)

    def edit(
        self,
        index: int,
        text: str,
        *,
        images: Sources | None = None,
        cancel: Event | None = None,
        **settings: Unpack[ReplyArguments],
    ) -> Stream:
        """Replace a user message, drop what follows it, and stream a reply.

        `text` is its whole content, so `Attachment.join` keeps any files. Without `images` it keeps its pictures.
        """
        self._replier.end_stream()
        earlier = self.messages[: self._index(index, "user")]
        message = user_message(text, self.messages[index].images if images is None else images)
        return self._answer((*earlier, message), settings, cancel)

    def continue_reply(
        self,
        *,
        used_tokens: int = 0,
        used_rounds: int = 0,
        cancel: Event | None = None,
        **settings: Unpack[ReplyArguments],
    ) -> Stream:
        """Stream more of the last reply, with its own settings and choice of tool: what it would have gone on to say.

        After the results of tools, stream the reply to those. `used_tokens` count against the last reply's
        `max_tokens`, and not against those of the replies to its tools' results. `used_rounds` count against
        `max_tool_rounds`.
        """
        for name, count in (("used_tokens", used_tokens), ("used_rounds", used_rounds)):
            if not isinstance(count, Integral) or count < 0:
                raise InputError(f"{name} must be a whole number from 0, not {count!r}.")
        self._replier.end_stream()
        if self.messages and self.messages[-1].role == "tool":
            if waiting := self.conversation.pending_calls:
                raise UsageError(f"The call to {waiting[0]['function']['name']} has no result yet. Add that first.")
            return self._answer(self.messages, settings, cancel, used_rounds=used_rounds)
        if len(self.messages) < 2 or self.messages[-1].role != "assistant":
            raise UsageError("There is no reply to continue.")
        earlier, begun = self.messages[:-1], self.messages[-1]
        return self._answer(earlier, settings, cancel, begun, used_tokens=used_tokens, used_rounds=used_rounds)

    def branch(self, count: int | None = None) -> "Chat":
        """A new chat with the first `count` messages and a copy of the cache."""
        if count is not None and not 0 <= count <= len(self.messages):
            raise InputError(f"A branch keeps from 0 to {len(self.messages)} messages, not {count}.")
        messages = self.messages[:count]
        first = self.conversation.first_in_view if self.conversation.first_in_view < len(messages) else 0
        conversation = replace(self.conversation, messages=messages, first_in_view=first)
        branch = Chat(self._engine, conversation, self._replier.excerpter.searcher)
        branch.embedder = self.embedder
        branch._functions, branch.max_tool_rounds, branch.scope = self._functions, self.max_tool_rounds, self.scope
        branch.allow_tools, branch.approve = self.allow_tools, self.approve
        if sequence := self._replier.live:
            branch._replier.sequence = sequence.fork()
        return branch

    def compare(self, index: int = -1, *, cancel: Event | None = None) -> Comparison:
        """Decode a reply again with no drafter. `UsageError` if the model or the text before it has changed since."""
        self._replier.end_stream()
        index = self._index(index, "assistant")
        before = self._replier.viewed(self.messages[:index])
        return replay(self._engine, before, self.messages[index], self._replier.live, self.scope, cancel)

    def save(self, path: str | os.PathLike[str], *, caches: bool = True) -> None:
        """Write a state file for `Session.resume`. Without `caches` it is small, and is prefilled when resumed."""
        sequence = self._replier.live
        named = self.conversation
        if not named.model:
            named = replace(named, **self._engine.model.origin)
        record = {"kind": "chat", "conversation": conversation_to_dict(named)}
        save_state(path, record, sequence.require_idle("save") if sequence else None, caches=caches)

    def save_caches(self, path: str | os.PathLike[str]) -> None:
        """Write only what `use_caches` takes: a state file without the messages, whose files may be very long."""
        sequence = self._replier.live
        record = {"kind": "chat", "conversation": conversation_to_dict(Conversation(**self._engine.model.origin))}
        save_state(path, record, sequence.require_idle("save") if sequence else None, caches=True)

    def use_caches(self, path: str | os.PathLike[str]) -> None:
        """Take a state file's caches. The next reply uses as much of them as agrees with the messages."""
        self.close()
        try:
            self._replier.sequence = restore(self._engine, read_state(path), self.conversation.pictures)
        except InputError as error:  # the messages are the record; the ids only save time
            notice(f"The conversation is read again: {error}")
        if sequence := self._replier.live:
            sequence.state.move_to(self.scope)

    def close(self) -> None:
        """Hand the KV cache to the prefix cache. The chat stays usable, and prefills whatever is evicted."""
        self._replier.close()

    def _index(self, index: int, role: str) -> int:
        if not -len(self.messages) <= index < len(self.messages) or self.messages[index].role != role:
            raise InputError(f"Message {index} is not one of this chat's {role} messages.")
        return index % len(self.messages)

    def _answer(
        self,
        messages: tuple[Message, ...],
        given: ReplyArguments,
        cancel: Event | None,
        begun: Message | None = None,
        earlier: Excerpts | None = None,
        used_tokens: int = 0,
        used_rounds: int = 0,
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
        goes_on = begun or messages[-1].role == "tool"
        replaces = messages[: len(self.messages)] != self.messages  # an edit or a regeneration
        if (limit := settings.max_tokens) and used_tokens >= limit:
            raise InputError(f"used_tokens must be from 0 to {limit - 1}, below max_tokens, not {used_tokens}.")
        first = settings.replace(max_tokens=limit and limit - used_tokens)
        stream = self._replier.reply(messages, first, choice, cancel, begun, earlier, whole)
        if not goes_on:
            self._repeats = replaces
        later = ToolChoice(parallel=choice.parallel)  # a forced call holds for the first reply only
        return self._run_tools(stream, settings, later, cancel, used_rounds) if self._functions else stream

    def _run_tools(
        self, stream: Stream, settings: Settings, choice: ToolChoice, cancel: Event | None, used_rounds: int
    ) -> Stream:
        fit = partial(fit_result, self._engine.model)
        caller = Caller(fit, self.allow_tools, self.approve, self._repeats, cancel or Event())
        loop = ToolLoop(self._record, self._replier, self._functions, caller, self.max_tool_rounds, used_rounds)
        yield from loop.run(stream, settings, choice, cancel)
