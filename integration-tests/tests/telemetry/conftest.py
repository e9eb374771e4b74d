"""Fixtures for the real binaries, their generated gRPC clients, and a traced caller."""

import json
import os
import subprocess
from importlib import import_module
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from collector import Collector
from harness import BIN_DIRECTORY, TIMEOUT_SECONDS

for name in [name for name in os.environ if name.startswith(("OTEL_", "HOOKPROOF_", "RUST_LOG"))]:
    # The workers of pytest-xdist inherit this environment, and must find the same binaries.
    if name != "HOOKPROOF_BIN_DIR":
        del os.environ[name]
os.environ["no_proxy"] = "127.0.0.1"


class Client:
    """Calls a method by name, with the current span as its parent."""

    def __init__(self, file, service, address):
        self.messages = import_module(f"hookproof.v1.{file}_pb2")
        stubs = import_module(f"hookproof.v1.{file}_pb2_grpc")
        self.stub = getattr(stubs, f"{service}Stub")(grpc.insecure_channel(address))

    def __call__(self, method, **fields):
        headers = {}
        propagate.inject(headers)
        request = getattr(self.messages, f"{method}Request")(**fields)
        return getattr(self.stub, method)(
            request, metadata=list(headers.items()), timeout=TIMEOUT_SECONDS
        )


class Process:
    def __init__(self, command, env, log):
        self.log = log
        with log.open("a") as stderr:
            self.child = subprocess.Popen(
                command, env=os.environ | env, stdout=subprocess.PIPE, stderr=stderr
            )
        line = self.child.stdout.readline()
        assert line, log.read_text()
        self.ready = json.loads(line)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def stop(self):
        self.child.terminate()
        assert self.child.wait(TIMEOUT_SECONDS) == 0


@pytest.fixture
def collector():
    collector = Collector()
    yield collector
    collector.close()


@pytest.fixture
def launcher(tmp_path):
    processes = []

    def start_process(name, env, *flags):
        processes.append(Process([BIN_DIRECTORY / name, *flags], env, tmp_path / f"{name}.log"))
        return processes[-1]

    def start_sender(env, *flags):
        default_flags = [
            "--listen",
            "127.0.0.1:0",
            "--data-dir",
            tmp_path / "store",
            "--allow-net",
            "loopback",
        ]
        process = start_process("hookproof-sender", env, *default_flags, *flags)
        process.call = Client("sender", "SenderService", process.ready["grpc"])
        return process

    def start_verifier(env, *flags):
        default_flags = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
        process = start_process("hookproof-verifier", env, *default_flags, *flags)
        process.call = Client("verifier", "VerifierService", process.ready["grpc"])
        return process

    def start_both(env):
        process = start_process("hookproof", env, "up")
        ready = process.ready
        return SimpleNamespace(
            process=process,
            address=ready["verifier"],
            sender=Client("sender", "SenderService", ready["sender"]),
            verifier=Client("verifier", "VerifierService", ready["verifier"]),
            traces=Client("trace", "TraceService", ready["verifier"]),
        )

    yield SimpleNamespace(
        start_sender=start_sender, start_verifier=start_verifier, start_both=start_both
    )
    for process in reversed(processes):
        process.child.terminate()
        process.child.communicate(timeout=TIMEOUT_SECONDS)


@pytest.fixture
def create_tracer():
    def create_exporting_tracer(endpoint):
        provider = TracerProvider(
            resource=Resource({"service.name": "shop"}), shutdown_on_exit=False
        )
        exporter = OTLPSpanExporter(endpoint, insecure=True, compression=grpc.Compression.Gzip)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        return provider.get_tracer("tests")

    return create_exporting_tracer
