"""Converts plain Python values to the API's messages, using the messages' descriptors."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, TypeVar

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message

from ._options import Duration
from .v1.contract_pb2 import RetryPolicy

MessageT = TypeVar("MessageT", bound=Message)

_SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in {
        "us": 1e-6,
        "ms": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86_400,
        "w week weeks": 604_800,
    }.items()
    for name in names.split()
}
_DURATION_TERM = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*")
_POLICY_KEYS = frozenset(RetryPolicy.DESCRIPTOR.fields_by_name)


def build_message(
    message_type: type[MessageT], options: Mapping[str, Any], **fields: Any
) -> MessageT:
    """Builds a message from `options` and `fields`, moving RetryPolicy keys into `policy`."""
    fields = {**options, **fields}
    policy = {key: fields.pop(key) for key in _POLICY_KEYS & fields.keys()}
    if policy:
        fields["policy"] = {**(fields.get("policy") or {}), **policy}
    return message_type(**_convert_fields(message_type.DESCRIPTOR, fields))


def parse_duration(value: Duration, name: str = "timeout") -> timedelta:
    """Converts `value` to a timedelta. `name` is the option that an error message names."""
    if isinstance(value, timedelta):
        return value
    if isinstance(value, int | float):
        return timedelta(seconds=value)
    text = str(value).strip().lower()
    unsigned = text.removeprefix("-")
    terms = _DURATION_TERM.findall(unsigned)
    if (
        not terms
        or _DURATION_TERM.sub("", unsigned)
        or any(unit not in _SECONDS_PER_UNIT for _, unit in terms)
    ):
        raise ValueError(
            f"{name}: {value!r} is not a duration; "
            "give a number and a unit, as in 100ms, 1.5s or 2h"
        )
    total = timedelta(seconds=sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in terms))
    return total if unsigned == text else -total


def _expand_policy_shorthands(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces the values that contract files and flags accept too with the API's fields."""
    fields = dict(values)
    if fields.get("max_attempts") == "unlimited":
        fields.update(max_attempts=None, unlimited_attempts=True)
    if isinstance(jitter := fields.get("jitter"), float):
        if fields.get("jitter_ratio") is not None:
            raise ValueError(f"jitter: {jitter} already sets jitter_ratio; keep one of them")
        fields.update(jitter=None, jitter_ratio=jitter)
    return fields


def _convert_fields(descriptor: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    if descriptor.name == "RetryPolicy":
        values = _expand_policy_shorthands(values)
    known_fields = descriptor.fields_by_name
    for name in values.keys() - known_fields.keys():
        choices = [*known_fields, *(_POLICY_KEYS if "policy" in known_fields else ())]
        suggestions = difflib.get_close_matches(name, choices, 1)
        hint = (
            f"did you mean {suggestions[0]}?"
            if suggestions
            else f"it has {', '.join(known_fields)}"
        )
        raise TypeError(f"{descriptor.name} has no {name!r}; {hint}")
    return {
        name: _convert_field(known_fields[name], value)
        for name, value in values.items()
        if value is not None
    }


def _convert_field(field: FieldDescriptor, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {key: _convert_string(field, item) for key, item in value.items()}
    if not field.is_repeated:
        return _convert_value(field, value)
    # A string is iterable too, and would be split into one item for each character.
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{field.name} takes a list, not {type(value).__name__}")
    return [_convert_value(field, item) for item in value]


def _convert_value(field: FieldDescriptor, value: Any) -> Any:
    if isinstance(value, Message):
        return value
    if field.message_type:
        return _convert_message(field.name, field.message_type, value)
    if field.enum_type and isinstance(value, str):
        return _convert_enum(field.name, field.enum_type, value)
    if field.type == field.TYPE_STRING:
        return _convert_string(field, value)
    if field.type == field.TYPE_BYTES:
        return convert_bytes(field.name, value)
    return value


def convert_bytes(name: str, value: Any) -> bytes:
    def convert_mapping(item: Any) -> dict[Any, Any]:
        if isinstance(item, Mapping):
            return dict(item)
        type_name = type(item).__name__
        raise TypeError(f"{name}: JSON cannot represent this {type_name}; convert it first")

    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    try:
        return json.dumps(value, allow_nan=False, default=convert_mapping).encode()
    except ValueError as error:
        raise ValueError(f"{name}: {error}; to send invalid JSON, give it as text") from None


def _convert_enum(name: str, descriptor: EnumDescriptor, keyword: str) -> int:
    unspecified, *choices = descriptor.values
    prefix = unspecified.name.removesuffix("UNSPECIFIED")
    numbers = {choice.name.removeprefix(prefix).lower(): choice.number for choice in choices}
    if keyword.lower() not in numbers:
        raise ValueError(f"{name}: {keyword!r} is not one of {', '.join(numbers)}")
    return numbers[keyword.lower()]


def _convert_string(field: FieldDescriptor, value: Any) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise TypeError(f"{field.name} takes text, not {type(value).__name__}")
    return value


def _convert_message(name: str, descriptor: Descriptor, value: Any) -> Any:
    match descriptor.name, value:
        case "Duration", _:
            return parse_duration(value, name)
        case "Timestamp", datetime():
            # A naive datetime is local time in Python, but protobuf would read it as UTC.
            return value.astimezone()
        case "Step", int():
            value = {"status": value}
        case "Step", str():
            value = {"fault": value}
        case "Window", (min_delay, max_delay):
            value = {"min": min_delay, "max": max_delay}
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} takes a {descriptor.name}, not {type(value).__name__}")
    return _convert_fields(descriptor, value)
