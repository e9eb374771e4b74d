import gzip

import pytest

from hookproof import HookproofError, Shot, Step


def test_requests_and_replies_have_headers_by_name_and_text_and_json(hookproof):
    inbox = hookproof.inbox(Step(headers={"X-Reply": "b"}, body={"ok": True}))
    verdict = hookproof.send(inbox, '{"name":"é"}', headers={"X-Shop": "a"}).assert_delivered()
    for request in inbox.attempts() + inbox.await_attempts():
        assert (request.get_header("X-SHOP"), request.get_header("x-none")) == ("a", None)
        assert (request.text, request.json) == ('{"name":"é"}', {"name": "é"})
    assert verdict.attempts[0].get_header("x-shop") == "a"
    with pytest.raises(HookproofError, match=r"0 of the body's 13 bytes.*inbox\.attempts"):
        _ = verdict.attempts[0].text
    (reply,) = hookproof.fire(inbox, Shot(event_id="a"))
    assert (reply.get_header("x-reply"), reply.json) == ("b", {"ok": True})


def test_text_follows_content_encoding_and_charset(hookproof):
    inbox = hookproof.inbox()
    for payload, headers in [
        (gzip.compress("é".encode()), {"content-encoding": "GZIP"}),
        ("é".encode("latin-1"), {"content-type": 'text/plain; charset="ISO-8859-1"'}),
    ]:
        hookproof.fire(inbox, Shot(event_id="a", payload=payload, set_headers=headers))
    assert [request.text for request in inbox.attempts()] == ["é", "é"]
