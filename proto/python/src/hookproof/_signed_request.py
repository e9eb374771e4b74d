"""The result of `sign`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SignedRequest:
    """A request for a test client to send."""

    #: The scheme's headers and content-type.
    headers: dict[str, str]
    body: bytes
    #: The `url` option, to which a scheme can add a query parameter.
    url: str
    event_id: str
