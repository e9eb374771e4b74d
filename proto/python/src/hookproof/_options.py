"""The option types. Their keys are message fields, which the .proto files document."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, TypeAlias, TypedDict

#: Text such as "100ms" or "1h 30m", a timedelta, or a number of seconds.
Duration: TypeAlias = str | timedelta | float
#: Bytes are sent unchanged, text as UTF-8, and a mapping or list as JSON.
Payload: TypeAlias = bytes | str | Mapping[str, Any] | list[Any]
FilePath: TypeAlias = str | os.PathLike[str]
#: A header's exact value; True for any value; False or None if it must be absent.
HeaderConditions: TypeAlias = Mapping[str, str | bool | None]
Fault: TypeAlias = Literal[
    "reset", "close", "hang", "garbage", "truncate", "drip", "flood", "stall"
]
FinalState: TypeAlias = Literal["delivered", "dead_lettered", "cancelled"]


class Policy(TypedDict, total=False):
    """When a failed delivery is retried, and when retries stop."""

    preset: str
    max_attempts: int | Literal["unlimited"]
    unlimited_attempts: bool
    base_delay: Duration
    multiplier: float
    exponent: float
    delay_offset: Duration
    count_from_zero: bool
    max_delay: Duration
    schedule: Sequence[Duration]
    windows: Sequence[tuple[Duration, Duration]]
    #: A float stands for `jitter_ratio`.
    jitter: Literal["none", "ratio", "full", "equal", "up", "added", "decorrelated"] | float
    jitter_ratio: float
    jitter_amount: Duration
    jitter_amount_grows: bool
    cap_after_jitter: bool
    retry_on: Sequence[int | str]
    instant_retry_on_reset: bool
    follow_redirects: bool
    retry_after: Literal["at_least", "replace", "ignore"]
    max_retry_after: Duration
    retry_after_on: Sequence[int]
    retry_after_jitter: bool
    attempt_timeout: Duration
    max_age: Duration
    max_age_mode: Literal["planned", "elapsed", "truncate"]
    time_scale: float
    seed: int


class CustomScheme(TypedDict, total=False):
    """An HMAC scheme described as data."""

    signature_header: str
    signature_format: str
    signed_content: str
    timestamp_header: str
    id_header: str
    hash: str


class Signing(TypedDict, total=False):
    """How requests are signed. `secrets` lists the newest first."""

    scheme: str
    secrets: Sequence[str]
    tolerance: Duration
    custom: CustomScheme


class Step(TypedDict, total=False):
    """The response to one attempt. The inbox holds, forwards, delays and responds, in order."""

    status: int
    headers: Mapping[str, str]
    body: Payload
    retry_after: Duration
    retry_after_as_date: bool
    delay: Duration
    fault: Fault
    barrier: str
    forward: bool
    times: int


class Locator(TypedDict, total=False):
    """The location of the event id in a request. Set exactly one key."""

    header: str
    json_pointer: str
    body_hash: bool
    form_field: str
    query: str
    url: bool


class Shot(TypedDict, total=False):
    """One raw request, which is valid except for the overrides that are set."""

    event_id: str
    payload: Payload
    signed_payload: Payload
    secret: str
    timestamp_offset: Duration
    set_headers: Mapping[str, str]
    remove_headers: Sequence[str]
    abandon: bool
    timestamp: str
    method: str
    start_delay: Duration
    split_offsets: Sequence[int]
    header_names: Sequence[str]


class InboxOptions(TypedDict, total=False):
    name: str
    event_id: Locator
    signing: Signing
    forward_url: str
    match: Mapping[str, str]
    volatile: Sequence[str]


class TraceContext(TypedDict, total=False):
    """The W3C trace context of the caller."""

    traceparent: str
    tracestate: str


class SendOptions(Policy, TraceContext, total=False):
    event_id: str
    headers: Mapping[str, str]
    signing: Signing | None
    labels: Mapping[str, str]
    not_before: datetime
    ordering_key: str


class FireOptions(TypedDict, total=False):
    signing: Signing | None
    together: bool
    timeout: Duration


class MatchOptions(TypedDict, total=False):
    """Conditions on a request. A JSON condition takes a value, or a string of JSON text."""

    method: str
    #: The path below the inbox's URL.
    path: str
    headers: HeaderConditions
    #: Bytes and text must be equal. Other data is compared like `json`.
    body: Payload
    json: Any
    json_subset: Any
    json_schema: Any
    event_id: str
    after_cursor: str
    timeout: Duration
    quiet_period: Duration


class SignOptions(TypedDict, total=False):
    event_id: str
    url: str
    content_type: str
    timestamp_offset: Duration


class VerifyOptions(Policy, total=False):
    """The policy's fields declare the whole policy: those that are unset take their defaults."""

    #: Fields that the delivery's own policy must have. No other field is compared.
    expect_policy: Policy
    #: A contract file, which supplies the policy and the tolerances.
    contract: FilePath
    #: Each of these is the condition of `MatchOptions` that every attempt must satisfy.
    expect_headers: HeaderConditions
    expect_json: Any
    expect_json_subset: Any
    expect_json_schema: Any
    early_tolerance: Duration
    late_tolerance: Duration
    timeout: Duration
    expect_attempts: int
    expect_body: Payload
    after_cursor: str
    run: int
    quiet_period: Duration


class OutcomeOptions(TypedDict, total=False):
    reason: Literal["exhausted", "not_retryable", "expired"]
    attempts: int
    last_status: int
    detail: str
    run: int


class Filter(TypedDict, total=False):
    delivery_ids: Sequence[str]
    event_id: str
    states: Sequence[Literal["scheduled", "in_flight"] | FinalState]
    url_prefix: str
    labels: Mapping[str, str]
    accepted_after: datetime
    accepted_before: datetime


class EndpointOptions(Policy, total=False):
    id: str
    event_types: Sequence[str]
    headers: Mapping[str, str]
    signing: Signing | None
    rate_limit: float
    max_in_flight: int
    disabled: bool
    disable_after: Duration


class PublishOptions(TraceContext, total=False):
    event_id: str
    ordering_key: str
    labels: Mapping[str, str]


class CheckOptions(TypedDict, total=False):
    """Apart from `timeout` and `env`, each key is a flag of the command."""

    only: Sequence[str]
    skip: Sequence[str]
    require: Sequence[str]
    junit: FilePath
    html: FilePath
    timeout: Duration
    #: Variables that are added to the command's environment.
    env: Mapping[str, str]


class AuditOptions(CheckOptions, total=False):
    time_limit: Duration
    jobs: int
    http_listen: str
    public_url: str
    http_tls_cert: FilePath
    http_tls_key: FilePath
    http_tls_self_signed: FilePath


class DrillOptions(CheckOptions, total=False):
    url: str
