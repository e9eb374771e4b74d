"""Accessors for the headers and body of a recorded request or a reply."""

import gzip
import json
import zlib
from collections.abc import Callable
from email.message import Message as MimeHeaders
from typing import Any

from ._errors import HookproofError

_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "identity": bytes,
    "gzip": gzip.decompress,
    "x-gzip": gzip.decompress,
    "deflate": zlib.decompress,
}


class HttpAccessors:
    """Members of every `ReceivedAttempt` and `Reply`. Their type stubs name this as a base."""

    def get_header(self: Any, name: str) -> str | None:
        """Returns the header `name`, in any letter case. Repeated values are joined with ", "."""
        values = [header.value for header in self.headers if header.name == name.lower()]
        return ", ".join(values) if values else None

    @property
    def text(self) -> str:
        """The body as text, after its Content-Encoding and in its charset, by default UTF-8."""
        headers = MimeHeaders()
        headers["content-type"] = self.get_header("content-type") or ""
        return _decompress_body(self).decode(headers.get_content_charset("utf-8-sig"), "replace")

    @property
    def json(self) -> Any:
        """The body as parsed JSON."""
        return json.loads(self.text)


def add_accessors(message_type: type) -> None:
    """Copies the members of `HttpAccessors`, because a generated class cannot be subclassed."""
    for name, member in vars(HttpAccessors).items():
        if not name.startswith("_"):
            setattr(message_type, name, member)


def _decompress_body(message: Any) -> bytes:
    body: bytes = message.body
    if len(body) < getattr(message, "body_size", 0):
        cause = (
            "the verifier dropped it to stay within --max-memory"
            if message.body_dropped
            else "read it from inbox.attempts()"
        )
        raise HookproofError(
            f"this record has {len(body)} of the body's {message.body_size} bytes; {cause}"
        )
    codings = (message.get_header("content-encoding") or "").lower().replace(",", " ").split()
    for coding in reversed(codings):
        if coding not in _DECOMPRESSORS:
            raise HookproofError(
                f"cannot decode the Content-Encoding {coding!r}; read body instead"
            )
        body = _DECOMPRESSORS[coding](body)
    return body
