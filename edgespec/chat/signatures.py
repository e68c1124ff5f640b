"""Thinking inside a `signature` or an `encrypted_content`, for clients that send back nothing else of it.

The text is only encoded. So it can be had again after a restart, and the server need keep nothing.
"""

import base64

_MARK = b"edgespec-thinking:"


def signature_of(thinking: str) -> str:
    """In base64, since some clients decode it and encode it again."""
    return base64.b64encode(_MARK + thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Empty if the signature is another server's, or is damaged."""
    try:
        data = base64.b64decode(signature, validate=True)
        return data.removeprefix(_MARK).decode() if data.startswith(_MARK) else ""
    except ValueError:
        return ""
