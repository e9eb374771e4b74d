"""Starts or joins the two daemons."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from typing_extensions import Self

from ._command import find_binary
from ._connection import Connection, OptionalPath
from ._errors import HookproofError
from ._producer import Producer
from ._submit_queue import QueueLimits
from .v1.endpoint_pb2_grpc import EndpointServiceStub
from .v1.sender_pb2_grpc import SenderServiceStub
from .v1.trace_pb2_grpc import TraceServiceStub
from .v1.verifier_pb2_grpc import VerifierServiceStub


class Daemons:
    """A sender and a verifier that follows it, with the generated stubs of their services."""

    def __init__(
        self,
        sender: str,
        verifier: str,
        *,
        token_file: OptionalPath = None,
        ca_file: OptionalPath = None,
    ) -> None:
        """Joins running daemons. An address is HOST:PORT or a URL."""
        self.sender = Connection("sender", sender, token_file, ca_file)
        self.verifier = Connection("verifier", verifier, token_file, ca_file)
        self.sender_stub = SenderServiceStub(self.sender.channel)
        self.endpoint_stub = EndpointServiceStub(self.sender.channel)
        self.verifier_stub = VerifierServiceStub(self.verifier.channel)
        self.trace_stub = TraceServiceStub(self.verifier.channel)
        #: Executes `send` and `publish` for all tests, whose runner limits their time.
        self.producer = Producer(lambda: self.sender, QueueLimits())
        self._exit_stack = ExitStack()
        self._process_id = os.getpid()

    @classmethod
    def start(cls, *arguments: str) -> Self:
        """Runs `hookproof up` with `arguments`. It exits on `close`, or when this process does."""
        with ExitStack() as exit_stack:
            daemons = cls(*exit_stack.enter_context(_run_up_command(arguments)))
            daemons._exit_stack = exit_stack.pop_all()
        return daemons

    @classmethod
    def join_or_start(cls) -> Self:
        """Joins HOOKPROOF_SENDER and HOOKPROOF_VERIFIER if both are set, or else starts both."""
        sender, verifier, token_file, ca_file = (
            os.environ.get(f"HOOKPROOF_{name}")
            for name in ("SENDER", "VERIFIER", "TOKEN_FILE", "CA_FILE")
        )
        if sender and verifier:
            return cls(sender, verifier, token_file=token_file, ca_file=ca_file)
        return cls.start()

    def close(self) -> None:
        """Disconnects, and stops the daemons if they were started here."""
        # A forked child that leaves a `with` block must not stop its parent's daemons.
        if os.getpid() != self._process_id:
            return
        self.sender.channel.close()
        self.verifier.channel.close()
        # The channel is closed, so this does not wait for a response.
        self.producer.queue.close()
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _run_up_command(arguments: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yields the addresses of the sender and the verifier. On exit, stops them and waits."""
    # In a new session the child does not receive Ctrl-C, so it is available for cleanup calls, and
    # it removes its store even if this whole process group is killed.
    command = [find_binary(), "up", "--until-stdin-closes", *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        assert process.stdout
        line = process.stdout.readline()
        if not line:
            raise HookproofError(
                f"`{command[0]} up` exited with status {process.wait()}; see its standard error"
            )
        addresses = json.loads(line)
        try:
            yield addresses["sender"], addresses["verifier"]
        finally:
            # Closing stdin is not enough, because a forked child keeps that pipe open.
            process.terminate()
