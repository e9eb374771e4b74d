"""Converts the options of an assertion to the verifier's requests."""

import json
from collections.abc import Mapping
from typing import Any

from google.protobuf.json_format import ParseDict

from ._command import CommandResult
from ._deadline import get_wait_seconds
from ._errors import HookproofError
from ._messages import build_message, convert_bytes
from .v1.verifier_pb2 import MatchEventsRequest, VerifyRequest

_JSON_CONDITIONS = ("json", "json_subset", "json_schema")


def build_verify_request(options: Mapping[str, Any], **fields: Any) -> VerifyRequest:
    """Ignores the option `contract`, which `apply_contract` adds."""
    values = {"latest_run": True, **options}
    contract = values.pop("contract", None)
    _validate_expected_policy(values.get("expect_policy"))
    values["timeout"] = get_wait_seconds(values.get("timeout"))
    conditions = {
        name: values.pop(f"expect_{name}", None) for name in ("headers", *_JSON_CONDITIONS)
    }
    if _is_json_data(values.get("expect_body")):
        conditions["body"] = values.pop("expect_body")
    values.setdefault("expect_request", _convert_matcher(conditions))
    request = build_message(VerifyRequest, values, **fields)
    if contract is not None and request.HasField("policy"):
        raise TypeError("contract already sets the policy; remove it, or the policy options")
    return request


def apply_contract(request: VerifyRequest, plan_result: CommandResult) -> None:
    """Fills the unset policy and tolerances from the result of `hookproof plan`."""
    if plan_result.status != 0:
        raise HookproofError(f"cannot use the contract: {plan_result.stderr.rstrip()}")
    declared = ParseDict(json.loads(plan_result.stdout)["verify"], VerifyRequest())
    for name in ("policy", "early_tolerance", "late_tolerance"):
        if declared.HasField(name) and not request.HasField(name):
            getattr(request, name).CopyFrom(getattr(declared, name))
    request.compare_policy = True


def build_match_request(options: Mapping[str, Any], **fields: Any) -> MatchEventsRequest:
    conditions = dict(options)
    values = {
        name: conditions.pop(name, None) for name in ("event_id", "quiet_period", "after_cursor")
    }
    values["timeout"] = get_wait_seconds(conditions.pop("timeout", None))
    return build_message(MatchEventsRequest, values, matcher=_convert_matcher(conditions), **fields)


def _validate_expected_policy(policy: object) -> None:
    """The API cannot tell False, None or [] from an unset field, which is not compared."""
    for name, value in policy.items() if isinstance(policy, Mapping) else ():
        if value is False or value in (None, [], ()):
            raise ValueError(
                f"expect_policy cannot compare {name} with {value!r}; "
                "read it from the verdict's policy"
            )


def _convert_matcher(conditions: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the fields of a `RequestMatcher` message, or None if there is no condition."""
    fields = {name: value for name, value in conditions.items() if value is not None}
    if _is_json_data(fields.get("body")):
        if "json" in fields:
            raise TypeError("data as the body already sets the JSON condition; keep one of them")
        fields["json"] = fields.pop("body")
    for name in fields.keys() & _JSON_CONDITIONS:
        fields[name] = convert_bytes(name, fields[name]).decode()
        # An empty field is unset, so the condition would always hold.
        if not fields[name]:
            raise ValueError(f"{name} is empty; give a value or JSON text")
    if headers := fields.pop("headers", None):
        fields.update(headers={}, present_headers=[], absent_headers=[])
        for name, value in headers.items():
            if value is True:
                fields["present_headers"].append(name)
            elif value is False or value is None:
                fields["absent_headers"].append(name)
            else:
                fields["headers"][name] = value
    return fields or None


def _is_json_data(value: object) -> bool:
    return value is not None and not isinstance(value, str | bytes | bytearray | memoryview)
