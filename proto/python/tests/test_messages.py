from datetime import timedelta

import pytest
from google.protobuf.json_format import MessageToDict

from hookproof import _options as options
from hookproof._messages import build_message, parse_duration
from hookproof.v1 import contract_pb2, sender_pb2, verifier_pb2

#: For each RetryPolicy field, an option value and the protobuf JSON that it must convert to.
POLICY_EXAMPLES = {
    "preset": ("svix", "svix"),
    "max_attempts": (4, 4),
    "base_delay": ("1500ms", "1.500s"),
    "multiplier": (2, 2),
    "max_delay": (timedelta(minutes=1), "60s"),
    "schedule": (["1s", 2], ["1s", "2s"]),
    "windows": ([("1s", "2s")], [{"min": "1s", "max": "2s"}]),
    "jitter": ("full", "JITTER_FULL"),
    "jitter_ratio": (0.5, 0.5),
    "cap_after_jitter": (True, True),
    "retry_on": ([429, "5xx"], ["429", "5xx"]),
    "retry_after": ("ignore", "RETRY_AFTER_IGNORE"),
    "max_retry_after": ("1h", "3600s"),
    "attempt_timeout": (3, "3s"),
    "max_age": ("1d", "86400s"),
    "time_scale": (60, 60),
    "seed": (7, "7"),
    "unlimited_attempts": (True, True),
    "exponent": (4, 4),
    "delay_offset": ("15s", "15s"),
    "count_from_zero": (True, True),
    "jitter_amount": ("1s", "1s"),
    "jitter_amount_grows": (True, True),
    "instant_retry_on_reset": (True, True),
    "follow_redirects": (True, True),
    "retry_after_on": ([429, 503], [429, 503]),
    "retry_after_jitter": (True, True),
    "max_age_mode": ("truncate", "MAX_AGE_MODE_TRUNCATE"),
}


@pytest.mark.parametrize("name", list(contract_pb2.RetryPolicy.DESCRIPTOR.fields_by_name))
def test_option_sets_its_policy_field(name):
    value, expected = POLICY_EXAMPLES[name]
    request = build_message(sender_pb2.EnqueueRequest, {name: value})
    assert MessageToDict(request.policy, preserving_proto_field_name=True) == {name: expected}


def test_policy_shorthands_match_those_of_contract_files():
    request = build_message(sender_pb2.EnqueueRequest, {"max_attempts": "unlimited", "jitter": 0.3})
    assert request.policy == contract_pb2.RetryPolicy(unlimited_attempts=True, jitter_ratio=0.3)


@pytest.mark.parametrize("text", ["1.5s", "1500 ms", " 1.5S\r\n", "1s 500ms", "1.5 seconds", 1.5])
def test_duration_accepts_each_format(text):
    assert parse_duration(text) == timedelta(seconds=1.5)


@pytest.mark.parametrize("text", ["", "100", "ms", "1,5s", "1s and more", "1 fortnight", "--1s"])
def test_invalid_duration_error_names_field(text):
    with pytest.raises(ValueError, match=r"base_delay: .* is not a duration"):
        build_message(sender_pb2.EnqueueRequest, {"base_delay": text})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_attemps": 1}, "did you mean max_attempts"),
        ({"signing": {"secret": "s"}}, "did you mean secrets"),
        ({"signing": {"secrets": "hunter2"}}, "^secrets takes a list, not str$"),
        ({"signing": "hunter2"}, "^signing takes a Signing, not str$"),
        ({"jitter": "some"}, "not one of none, ratio, full, equal"),
        ({"url": object()}, "url takes text"),
    ],
)
def test_invalid_option_error_names_cause(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_message(sender_pb2.EnqueueRequest, fields)


@pytest.mark.parametrize(
    ("option_type", "message"),
    [
        (options.Policy, contract_pb2.RetryPolicy),
        (options.Signing, contract_pb2.Signing),
        (options.CustomScheme, contract_pb2.CustomScheme),
        (options.Step, verifier_pb2.Step),
        (options.Locator, verifier_pb2.Locator),
        (options.Shot, sender_pb2.Shot),
        (options.Filter, sender_pb2.DeliveryFilter),
    ],
)
def test_option_type_has_every_field_of_its_message(option_type, message):
    assert set(option_type.__annotations__) == set(message.DESCRIPTOR.fields_by_name)
