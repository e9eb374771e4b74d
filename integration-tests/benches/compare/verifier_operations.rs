//! Each of the verifier's RPCs, commands and pages, with few and with many records.

use hookproof::Inbox;
use hookproof_integration_tests::sender::{build_policy, build_request};
use hookproof_proto::v1::{self, State};

use crate::{shell::Daemons, statistics::*};

pub async fn measure_verifier_operations() {
    let mut table = ResultTable::default();
    for (name, inboxes, events, attempts) in [
        ("100 events", 1, 100, 3),
        ("100000 events", 1, 100_000, 3),
        ("10000 inboxes", 10_000, 10, 3),
        ("1000 attempts", 1, 100, 1000),
    ] {
        table.add_column(name);
        let daemons = Daemons::start().await;
        let inbox = populate_inboxes(&daemons, inboxes, events).await;
        let failures = v1::Step { status: 500, times: attempts - 1, ..Default::default() };
        let script = vec![failures, v1::Step { status: 200, ..Default::default() }];
        let script =
            v1::SetScriptRequest { inbox: inbox.name.clone(), script, ..Default::default() };
        daemons.kit.verifier().verifier().set_script(script).await.expect("SetScript succeeds");
        let delivery = daemons
            .kit
            .send(&inbox, "{}")
            .retry(build_policy(0, attempts))
            .await
            .expect("Enqueue succeeds");
        delivery.assert_delivered().await;
        measure_rpcs(&mut table, &daemons, &inbox.name, &delivery.event_id).await;
        measure_commands_and_pages(&mut table, &daemons, &inbox.name, &delivery.event_id).await;
        daemons.stop().await;
    }
    table.print_table();
}

/// Delivers `events` traced events to each of `inboxes` new inboxes, and returns the last inbox.
async fn populate_inboxes(daemons: &Daemons, inboxes: usize, events: usize) -> Inbox {
    let kit = &daemons.kit;
    let mut created = Vec::new();
    for _ in 0..inboxes {
        created.push(kit.inbox([200]).await.expect("CreateInbox succeeds"));
    }
    let requests = created
        .iter()
        .flat_map(|inbox| vec![build_request(&inbox.url, build_policy(1, 1)); events]);
    let mut sender = kit.sender().sender();
    for batch in Vec::from_iter(requests).chunks(1000) {
        let accepted = sender.enqueue_batch(v1::EnqueueBatchRequest { deliveries: batch.into() });
        let last = accepted
            .await
            .expect("the sender accepts it")
            .into_inner()
            .deliveries
            .pop()
            .expect("the batch is not empty");
        kit.trace(&last.delivery_id, &["outcome"]).await.expect("it is delivered and traced");
    }
    created.pop().expect("CreateInbox succeeds")
}

async fn measure_rpcs(table: &mut ResultTable, daemons: &Daemons, inbox: &str, event: &str) {
    let client = || daemons.kit.verifier().verifier();
    let inbox = || inbox.into();
    let event_id = || event.into();
    let build_create_request =
        |index| v1::CreateInboxRequest { name: format!("new-{index}"), ..Default::default() };
    table
        .measure_call("CreateInbox", async |index| {
            client().create_inbox(build_create_request(index)).await.expect("CreateInbox succeeds")
        })
        .await;
    let build_delete_request = |index| v1::DeleteInboxRequest { inbox: format!("new-{index}") };
    table
        .measure_call("DeleteInbox", async |index| {
            client().delete_inbox(build_delete_request(index)).await.expect("DeleteInbox succeeds")
        })
        .await;
    let script = |index| v1::SetScriptRequest {
        inbox: inbox(),
        event_id: format!("own-{index}"),
        ..Default::default()
    };
    table
        .measure_call("SetScript", async |index| {
            client().set_script(script(index)).await.expect("SetScript succeeds")
        })
        .await;
    let build_release_request =
        |index| v1::ReleaseRequest { inbox: inbox(), barrier: format!("gate-{index}") };
    table
        .measure_call("Release", async |index| {
            client().release(build_release_request(index)).await.expect("Release succeeds")
        })
        .await;
    let outcome = || Some(v1::Outcome { state: State::Cancelled.into(), ..Default::default() });
    let build_report_request = |index| v1::ReportOutcomeRequest {
        inbox: inbox(),
        event_id: format!("own-{index}"),
        outcome: outcome(),
    };
    table
        .measure_call("ReportOutcome", async |index| {
            client()
                .report_outcome(build_report_request(index))
                .await
                .expect("ReportOutcome succeeds")
        })
        .await;

    for (name, event_id) in [("one event", event), ("the inbox", "")] {
        let build_list_request = || v1::ListAttemptsRequest {
            inbox: inbox(),
            event_id: event_id.into(),
            ..Default::default()
        };
        let list_page = async |_| {
            client().list_attempts(build_list_request()).await.expect("the list call succeeds")
        };
        table.measure_call(&format!("ListAttempts of {name}"), list_page).await;
    }
    let watch_event = async |_| {
        let request =
            v1::WatchRequest { inbox: inbox(), event_id: event_id(), ..Default::default() };
        let mut stream = client().watch(request).await.expect("Watch succeeds").into_inner();
        while stream.message().await.expect("the stream does not fail").is_some() {}
    };
    table.measure_call("Watch of one event, to its outcome", watch_event).await;
    let verify =
        || v1::VerifyRequest { inbox: inbox(), event_id: event_id(), ..Default::default() };
    let assert_passes = async |_| {
        assert!(client().verify(verify()).await.expect("Verify succeeds").get_ref().passed)
    };
    table.measure_call("Verify", assert_passes).await;
    table
        .measure_call("GetTrace", async |_| {
            daemons.kit.trace(event, &["outcome"]).await.expect("a trace")
        })
        .await;
}

async fn measure_commands_and_pages(
    table: &mut ResultTable,
    daemons: &Daemons,
    inbox: &str,
    event: &str,
) {
    let event_selector = &format!("{inbox} --event-id {event}");
    let target_url = daemons.kit.inbox([200]).await.expect("CreateInbox succeeds").url;
    for (name, arguments) in [
        ("inbox create", "--name cli-{n} 500 200"),
        ("inbox release", "cli-{n} gate"),
        ("inbox delete", "cli-{n}"),
        ("inbox attempts", event_selector),
        ("inbox verify", event_selector),
        ("inbox export", event_selector),
        ("inbox resend", &format!("{event_selector} --to {target_url}")),
        ("watch --inbox", &format!("{event_selector} --until-outcome")),
        ("trace", event),
    ] {
        daemons.shell.measure_command(table, name, arguments).await;
    }
    for (name, path) in [
        ("all events", "/".into()),
        ("an inbox", format!("/inbox?inbox={inbox}")),
        ("an event", format!("/event?inbox={inbox}&id={event}")),
        ("a search", format!("/search?q={event}")),
    ] {
        daemons.measure_page(table, name, &path, event).await;
    }
}
