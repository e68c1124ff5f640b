"""A conversation as text: the record that outlives every model and cache."""

from dataclasses import dataclass, field

from edgespec.errors import InputError
from edgespec.session.results import FinishReason, Stats
from edgespec.session.settings import Settings

ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Message:
    """One turn. The fields after `thinking` are set on replies that edgespec generated."""

    role: str
    content: str
    thinking: str = field(default="", kw_only=True)
    tokens: tuple[int, ...] = field(default=(), kw_only=True)
    sources: tuple[tuple[str, int], ...] = field(default=(), kw_only=True)  # runs of (source, characters of content)
    settings: Settings | None = field(default=None, kw_only=True)  # with the seed that was used
    finish_reason: FinishReason | None = field(default=None, kw_only=True)  # "cancelled" while it streams
    stats: Stats | None = field(default=None, kw_only=True)
    fingerprint: str = field(default="", kw_only=True)  # of the weights, prompt and settings that gave `tokens`

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise InputError(f"A message's role must be one of {', '.join(ROLES)}, not {self.role!r}.")
        for text in (self.content, self.thinking):
            if not isinstance(text, str):
                raise InputError(f"A message's content must be text, not {type(text).__name__}.")


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A whole chat without its caches. `messages` leaves out the system prompt."""

    messages: tuple[Message, ...] = ()
    system: str | None = None
    title: str = ""
    settings: Settings = field(default_factory=Settings)
    model: str = ""  # the Hub id or folder that last answered
    bits: int | None = None  # the `bits` and `adapter` that it was loaded with
    adapter: str | None = None
    first_in_view: int = 0  # messages before this one no longer fit the model's context

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", tuple(self.messages))
        if not all(issubclass(kind, Message) for kind in set(map(type, self.messages))):
            raise InputError("Each of a conversation's messages must be a Message.")
        for name, kind in (("system", str | None), ("title", str), ("settings", Settings)):
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"A conversation's {name} cannot be {type(getattr(self, name)).__name__}.")
