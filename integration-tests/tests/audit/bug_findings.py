"""The mark and the advice that a report must have for each bug of fixtures/senders/sender.py."""

import re

# Maps a bug to patterns for the mark of its requests, and for its usual fix.
FINDINGS = {
    "no-backoff": ("early", "wait before each retry|base delay"),
    "linear-growth": ("early", "multiplier"),
    "cap-ignored": ("late", "limit each wait"),
    "one-attempt-too-many": ("unexpected retry", "count every failed attempt"),
    "one-attempt-too-few": ("not retried", "stops too soon"),
    "retries-400": ("unexpected retry", "outside retry_on"),
    "retries-204": ("unexpected retry", "200 to 299"),
    "drops-429": ("not retried", "every status in retry_on"),
    "jitter-absent": ("jitter", "random"),
    "jitter-same-for-all": ("jitter", "random"),
    "jitter-too-wide": ("early|late", "range"),
    "retry-after-ignored": ("before Retry-After", "as seconds"),
    "retry-after-in-milliseconds": ("before Retry-After", "as seconds"),
    "dates-ignored": ("before Retry-After", "HTTP date"),
    "no-timeout": ("not aborted|not retried|late", "timeout"),
    "drops-on-reset": ("not retried", "network errors"),
    "body-changes": ("original body", "serialize the body once"),
    "id-changes": ("new event id", "generate the id once"),
    "stale-signature": ("stale signature", "inside the retry loop"),
    "secret-not-decoded": ("invalid signature", "likely cause"),
    "follows-redirects": ("followed the redirect", "disable redirects"),
    "redirect-is-success": ("recorded as delivered", "record a delivery only"),
    "counter-shared-by-url": ("not retried|early|late", "with each event"),
    "dead-letter-missing": ("no dead letter", "wherever the sender stops"),
    "dead-letter-doubled": ("several dead letters", "unique key"),
    "length-in-characters": ("damaged body", "UTF-8 bytes"),
    "encoded-twice": ("damaged body", "UTF-8 bytes"),
    "query-dropped": ("altered query", "whole URL"),
    "query-decoded": ("altered query", "whole URL"),
    "retry-without-headers": ("no event id", "same code as the first attempt"),
    "retry-without-signature": ("missing signature", "sign every retry"),
    "retries-error-body": ("unexpected retry", "whatever its body"),
    "drops-on-html": ("not retried", "by the status alone"),
}


def assert_finding_explains_bug(check: dict, bug: str) -> None:
    mark_pattern, fix_pattern = FINDINGS[bug]
    finding = check["finding"]
    marks = [request["mark"] for request in finding["requests"]]
    assert any(re.search(mark_pattern, mark) for mark in marks), check["details"]
    assert re.search(fix_pattern, finding["fix"]), check["message"]
    assert finding["requests"][0]["request"]["headers"], check["details"]
