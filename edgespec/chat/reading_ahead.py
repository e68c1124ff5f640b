"""A chat's next prompt, prefilled while its message is typed."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from edgespec.chat.attachments import Files, listed_files
from edgespec.chat.items import user_message
from edgespec.chat.long_files import Excerpter
from edgespec.chat.messages import Conversation
from edgespec.chat.prompt_requests import files_to_search, unsent_request
from edgespec.notices import unasked_work
from edgespec.pictures import Sources, read_pictures
from edgespec.session.engine import Engine
from edgespec.session.handles.handle import SequenceHandle
from edgespec.session.handles.unsent import UnsentPrompt
from edgespec.session.state import SequenceState

_STAND_IN = "x"  # for a message with no text yet, which a template might leave out


class ReadAhead:
    """Reading ahead only saves time. After an error it stops, silently, until the message changes."""

    def __init__(self, engine: Engine, excerpter: Excerpter) -> None:
        self._engine, self._excerpter = engine, excerpter
        self._indexing: Iterator[object] = iter(())  # of the files that are too long to prefill
        self._prompt: UnsentPrompt | None = None
        self._made_from: tuple[object, ...] = ()

    def step(
        self,
        origin: SequenceHandle | None,
        before: Conversation,
        text: str,
        files: Files,
        images: Sources,
        changes: dict[str, Any],
        scope: str,
    ) -> bool:
        """Read one chunk of the prompt that this message would have after `before`, and say whether there was one."""
        if self._engine.busy:
            self._engine.step()
            return True
        with unasked_work():
            try:
                pictures, files = read_pictures(images), listed_files(files)  # which are read only if they are new
                if self._made_from != (wanted := (before, text, files, pictures, changes, scope)):
                    self._made_from = wanted
                    message = user_message(text if text.strip() else _STAND_IN, pictures, files)
                    conversation = replace(before, messages=(*before.messages, message))
                    model, settings = self._engine.model, before.settings.replace(**changes)
                    long = files_to_search(model, conversation, settings)
                    self._indexing = self._excerpter.index_ahead(long) if long else iter(())
                    request, end = unsent_request(model, conversation, settings, long)
                    self._prompt = UnsentPrompt(self._engine, origin, replace(request, scope=scope), end, self._prompt)
                return (self._prompt is not None and self._prompt.read()) or next(self._indexing, None) is not None
            except Exception:
                if self._prompt:
                    self._prompt.handle.close(keep=False)
                return False

    def hand_to(self, state: SequenceState) -> None:
        """Give what was read to the sequence that has begun a reply."""
        if prompt := self._take():
            with contextlib.suppress(Exception):
                prompt.hand_to(state)

    def close(self) -> None:
        """What was read goes to the prefix cache, in case the user comes back to it."""
        if prompt := self._take():
            prompt.handle.close()

    def _take(self) -> UnsentPrompt | None:
        prompt, self._prompt, self._made_from, self._indexing = self._prompt, None, (), iter(())
        return prompt
