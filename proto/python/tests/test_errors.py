from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

from hookproof import Daemons, Hookproof, HookproofError


def test_error_has_daemon_reason(hookproof):
    with pytest.raises(HookproofError) as error:
        hookproof.send(hookproof.inbox(), b"{}", multiplier=-1)
    assert error.value.reason == "INVALID_FIELD"


def test_advice_on_ports_is_given_only_if_daemon_is_unreachable():
    def reject_call(_, context):
        detail = Any()
        detail.Pack(ErrorInfo(reason="STORE_UNAVAILABLE", domain="hookproof"))
        status = Status(details=[detail]).SerializeToString()
        context.set_trailing_metadata([("grpc-status-details-bin", status)])
        context.abort(grpc.StatusCode.UNAVAILABLE, "the database is down")

    handlers = {"ListDeliveries": grpc.unary_unary_rpc_method_handler(reject_call)}
    service = grpc.method_handlers_generic_handler("hookproof.v1.SenderService", handlers)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with Daemons(address, address) as daemons:
        with pytest.raises(HookproofError, match=r"^the database is down$"):
            Hookproof(daemons).deliveries()
        server.stop(None).wait()
        with pytest.raises(HookproofError, match="HOOKPROOF_SENDER is its gRPC port"):
            Hookproof(daemons).deliveries()
