//! Each interface that carries a payload, from small to large.

use bytes::Bytes;
use hookproof::Hookproof;
use hookproof_integration_tests::sink::Sink;

use crate::{
    kits::{EXTERNAL_KITS, run_kit_test, time_external_kit},
    producer::{SECRET, build_payload_generator},
    shell::Daemons,
    statistics::*,
};

pub async fn measure_payload_sizes() {
    let mut table = ResultTable::default();
    for (name, size, attempts) in [
        ("100 B", 100, 1),
        ("64 KiB", 64 << 10, 1),
        ("8 MiB", 8 << 20, 1),
        ("100 attempts", 100, 100),
    ] {
        table.add_column(name);
        let daemons = Daemons::start().await;
        let payload = build_payload_generator(1, size)(0);
        table
            .measure_call("A test with the Rust kit", async |_| {
                run_kit_test(&daemons.kit, &payload, attempts).await
            })
            .await;
        let start = async |_| {
            run_kit_test(&Hookproof::start().await.expect("the daemons start"), &Bytes::new(), 1)
                .await
        };
        table.measure_call("Starting daemons, one test, stopping: Rust", start).await;
        for [kit, program, script] in EXTERNAL_KITS {
            let timings = time_external_kit(program, script, size, attempts, CALL_COUNT).await;
            table.set_cell(&format!("A test with the {kit} kit"), timings.test_ms);
            table.set_cell(
                &format!("Starting daemons, one test, stopping: {kit}"),
                timings.start_ms,
            );
        }
        if attempts == 1 {
            measure_commands(&mut table, &daemons, payload).await;
        }
        daemons.stop().await;
    }
    table.print_table();
}

async fn measure_commands(table: &mut ResultTable, daemons: &Daemons, payload: Bytes) {
    let Daemons { kit, shell, .. } = daemons;
    let sink = Sink::start(None);
    let shot = || [hookproof::shot("fired", payload.clone())];
    let fire = async |_| {
        assert_eq!(kit.fire(&*sink.url, shot()).await.expect("Fire succeeds")[0].status, 200)
    };
    table.measure_call("Fire", fire).await;

    let signing_flags = &format!("--data-file payload --secret {SECRET}");
    shell.write_file("payload", &payload);
    shell.write_file("headers", shell.run_line(&format!("sign {signing_flags}")).await);
    shell.run_line(&format!("endpoint put {} --tenant acme", sink.url)).await;
    let inbox = kit.inbox([200]).await.expect("CreateInbox succeeds");
    let delivery = kit.send(&inbox, payload.clone()).await.expect("the sender accepts it");
    delivery.assert_delivered().await;
    for (name, arguments) in [
        ("sign", signing_flags),
        ("verify-signature", &format!("{signing_flags} --headers-file headers")),
        ("get --payload", &delivery.id),
        ("inbox export", &inbox.name),
        ("inbox resend", &format!("{} --to {}", inbox.name, sink.url)),
        ("send --wait", &format!("{} {signing_flags}", sink.url)),
        ("publish", &"--tenant acme paid --data-file payload".into()),
    ] {
        shell.measure_command(table, name, arguments).await;
    }
    let page_path = format!("/event?inbox={}&id={}", inbox.name, delivery.event_id);
    daemons.measure_page(table, "an event", &page_path, &delivery.event_id).await;
}
