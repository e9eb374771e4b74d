"""The kit's error for everything but a failed assertion."""

import grpc


class HookproofError(Exception):
    """A daemon or command rejected a call, or was unreachable. A violation is an AssertionError."""

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode = grpc.StatusCode.UNKNOWN,
        reason: str = "",
        event_id: str = "",
    ) -> None:
        super().__init__(message)
        self.code = code
        #: The daemon's stable `ErrorInfo.reason`, such as "INVALID_FIELD", or else "".
        self.reason = reason
        #: Set by `send` and `publish`. A call that is repeated with this id is deduplicated.
        self.event_id = event_id
