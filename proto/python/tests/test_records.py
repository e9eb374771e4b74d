#: More than `Delivery.replays` lists.
REPLAY_COUNT = 102


def test_inbox_and_delivery_evaluate_latest_run(hookproof):
    inbox = hookproof.inbox({"status": 200, "times": REPLAY_COUNT}, 400)
    delivery = hookproof.send(inbox, {})
    for run in range(1, REPLAY_COUNT + 1):
        assert delivery.ended().run == run
        delivery.replay()
    for subject in (inbox, delivery):
        assert subject.assert_dead_lettered().outcome.run == REPLAY_COUNT + 1
        assert subject.assert_delivered(run=1).outcome.run == 1


def test_inbox_with_event_id_in_body_evaluates_latest_run(hookproof):
    inbox = hookproof.inbox(400, 200, event_id={"json_pointer": "/id"})
    delivery = hookproof.send(inbox, {"id": "evt_1"})
    inbox.assert_dead_lettered("evt_1")
    delivery.replay()
    assert inbox.assert_delivered("evt_1").outcome.run == 2


def test_streamed_attempt_has_whole_body(hookproof):
    inbox = hookproof.inbox()
    hookproof.send(inbox, "a" * 300_000)
    assert len(inbox.await_attempts()[0].body) == 300_000
