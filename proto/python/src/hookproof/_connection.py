"""The connection to one daemon, and the errors of its calls."""

import asyncio
import os
from collections.abc import AsyncGenerator, Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from ._errors import HookproofError
from ._threads import create_thread_executor

Request = TypeVar("Request")
Response = TypeVar("Response")
OptionalPath = str | os.PathLike[str] | None

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # A call may block for a long time, so keepalive pings detect a daemon that has died.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Connection:
    """A gRPC channel to one daemon. `role` is "sender" or "verifier".

    The asyncio methods use the same channel. A `grpc.aio` channel would belong to one event loop,
    but a connection is shared by tests that each have their own.
    """

    def __init__(
        self, role: str, address: str, token_file: OptionalPath, ca_file: OptionalPath
    ) -> None:
        self.role = role
        self.address = address
        scheme, _, target = address.rstrip("/").rpartition("://")
        if scheme == "https" or (ca_file and not scheme):
            root_certificates = Path(ca_file).read_bytes() if ca_file else None
            credentials = grpc.ssl_channel_credentials(root_certificates)
            self.channel = grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
        else:
            self.channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        self.metadata: tuple[tuple[str, str], ...] = ()
        if token_file:
            self.metadata = (("authorization", f"Bearer {_read_token(token_file)}"),)

    def call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        timeout_seconds: float | None = None,
    ) -> Response:
        """Calls `method` with the token, and raises HookproofError if the call fails."""
        __tracebackhide__ = True
        try:
            return method(request, timeout=timeout_seconds, metadata=self.metadata)
        except grpc.RpcError as error:
            raise self._convert_error(error) from None

    async def call_async(
        self, method: "grpc.UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        """Like `call`. Cancelling the task cancels the call."""
        __tracebackhide__ = True
        loop, is_done = asyncio.get_running_loop(), asyncio.Event()

        def notify_loop(_: object) -> None:
            # After a cancellation, the loop may already be closed.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(is_done.set)

        pending = method.future(request, metadata=self.metadata)
        try:
            pending.add_done_callback(notify_loop)
            await is_done.wait()
            return pending.result()
        except grpc.RpcError as error:
            raise self._convert_error(error) from None
        finally:
            pending.cancel()

    def stream_responses(
        self,
        method: "grpc.UnaryStreamMultiCallable[Request, Response]",
        request: Request,
        timeout_seconds: float,
    ) -> Generator[Response, None, None]:
        """Like `call`, for a streaming method. Closing the iterator cancels the stream."""
        __tracebackhide__ = True
        responses = method(request, timeout=timeout_seconds, metadata=self.metadata)
        try:
            yield from responses
        except grpc.RpcError as error:
            raise self._convert_error(error) from None
        finally:
            responses.cancel()

    async def stream_responses_async(
        self,
        method: "grpc.UnaryStreamMultiCallable[Request, Response]",
        request: Request,
        timeout_seconds: float,
    ) -> AsyncGenerator[Response, None]:
        __tracebackhide__ = True
        loop = asyncio.get_running_loop()
        responses = method(request, timeout=timeout_seconds, metadata=self.metadata)
        try:
            with create_thread_executor() as executor:
                read_response = partial(next, responses, None)
                while (response := await loop.run_in_executor(executor, read_response)) is not None:
                    yield response
        except grpc.RpcError as error:
            raise self._convert_error(error) from None
        finally:
            responses.cancel()

    def _convert_error(self, error: grpc.RpcError) -> HookproofError:
        message = error.details() or ""
        daemon = f"the {self.role} at {self.address}"
        variable = f"HOOKPROOF_{self.role.upper()}"
        reason = _read_error_reason(error)
        match error.code():
            # An error with a reason comes from the daemon, so the connection works.
            case grpc.StatusCode.UNAVAILABLE if not reason:
                message = (
                    f"cannot use {daemon}: {message}; check that it is running, that {variable} is "
                    "its gRPC port, and whether it requires TLS (HOOKPROOF_CA_FILE)"
                )
            case grpc.StatusCode.UNAUTHENTICATED:
                message = f"{daemon} requires its token; give its file in HOOKPROOF_TOKEN_FILE"
            case grpc.StatusCode.UNIMPLEMENTED if not message:
                message = f"{self.address} is not a {self.role} of this version; check {variable}"
        return HookproofError(message, error.code(), reason)


def _read_error_reason(error: grpc.RpcError) -> str:
    """Returns the reason in the error's `google.rpc.ErrorInfo`, or "" if it has none."""
    trailers: Any = error.trailing_metadata() or ()
    status = dict(trailers).get("grpc-status-details-bin", b"")
    # The numbers are those of `Status.details`, `Any.type_url`, `Any.value` and `ErrorInfo.reason`.
    for detail in _read_fields(status, 3):
        if _read_fields(detail, 1) == [b"type.googleapis.com/google.rpc.ErrorInfo"]:
            return b"".join(_read_fields(b"".join(_read_fields(detail, 2)), 1)).decode()
    return ""


def _read_fields(message: bytes, field_number: int) -> list[bytes]:
    """Returns each value of a length-delimited field of an encoded message."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in fields if field.field_number == field_number]


def _read_token(path: str | os.PathLike[str]) -> str:
    token = Path(path).read_text("utf-8-sig", "replace").strip()
    if not token or not all("!" <= character <= "~" for character in token):
        raise HookproofError(f"the token file {path} must be one line of ASCII with no spaces")
    return token
