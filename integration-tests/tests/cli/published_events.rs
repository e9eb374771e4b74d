//! The commands that list events, backfill an endpoint and delete a tenant.

use hookproof_integration_tests::{Receiver, shell::Shell};
use serde_json::json;

#[tokio::test]
async fn event_is_listed_backfilled_and_deleted_with_its_tenant() {
    let shell = Shell::with_daemons().await;
    let receiver = Receiver::with_status(200);
    for (event_type, id) in
        [("invoice.paid", "evt_1"), ("user.created", "evt_2"), ("user.created", "evt_3")]
    {
        shell
            .capture_stdout(&format!("publish {event_type} --tenant acme --event-id {id} -d [1]"))
            .await;
    }
    let list = shell
        .capture_json("event list --tenant acme --event-type user.* --since 1h --limit 1")
        .await;
    assert_eq!(list["events"].as_array().unwrap().len(), 1);
    assert_eq!(list["events"][0]["event_id"], "evt_2");
    assert_eq!(
        shell.capture_json("event list --tenant acme --before 1h").await,
        json!({ "events": [] })
    );
    assert_eq!(shell.capture_stdout("event get evt_1 --tenant acme --payload").await, "[1]");

    let put =
        format!("endpoint put {} --tenant acme --id billing --event-type invoice.*", receiver.url);
    shell.capture_stdout(&put).await;
    shell.run_line("endpoint backfill billing --tenant acme").await.assert_usage_error("--since");
    for expected in ["backfilled 1 event", "backfilled 0 events"] {
        assert_eq!(
            shell.capture_stdout("endpoint backfill billing --tenant acme --since 1h").await,
            expected
        );
    }
    assert_eq!(receiver.wait_for_requests(1).await[0].get_event_id(), "evt_1");
    shell.run_line("event list --tenant acme").await.assert_stdout_contains("billing");
    shell.run_line("event get evt_1 --tenant acme").await.assert_stdout_contains("backfill");

    let output = shell.run_line("purge --event-id evt_3").await.assert_exit_code(0);
    assert!(output.stderr.contains("1 event that matched no endpoint"), "{output:?}");
    shell.run_arguments(&["tenant", "delete", ""]).await.assert_usage_error("tenant");
    assert_eq!(
        shell.capture_stdout("tenant delete acme").await,
        "deleted 1 endpoint, 2 events and 1 delivery"
    );
    shell.run_line("event get evt_1 --tenant acme").await.assert_usage_error("evt_1");
}
