"""`/tokenize` and `/detokenize`, with the fields of both llama.cpp and vLLM."""

from edgespec.chat.session import Session
from edgespec.server.dialects.reading import Fields
from edgespec.server.dialects.writing import Json
from edgespec.server.failures import invalid


class TokenizeBody(Fields):
    model: str = ""
    content: str | None = None  # llama.cpp's
    add_special: bool | None = None
    with_pieces: bool = False
    prompt: str | None = None  # vLLM's
    add_special_tokens: bool | None = None

    def answer(self, session: Session) -> Json:
        text = self.prompt if self.content is None else self.content
        if text is None:
            raise invalid("content", "send the text as content or prompt. /v1/messages/count_tokens counts messages.")
        # Unless told, vLLM begins with the model's start token and llama.cpp does not.
        start = next(it for it in (self.add_special, self.add_special_tokens, self.content is None) if it is not None)
        ids = session.encode(text, start=start)
        tokens = [{"id": id, "piece": _piece(session.token_bytes(id))} for id in ids] if self.with_pieces else ids
        return {"tokens": tokens, "count": len(ids), "max_model_len": session.context_length}


class DetokenizeBody(Fields):
    model: str = ""
    tokens: list[int]

    def answer(self, session: Session) -> Json:
        return dict.fromkeys(("content", "prompt"), session.decode(self.tokens))


def _piece(data: bytes) -> str | list[int]:
    """A part of a character is given as its bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
