//! Benchmarks of Hookproof's real binaries against their peers, on loopback.
//! `integration-tests/bench` installs the peers and runs this. Arguments select sections; by
//! default all run.

mod commands;
mod distant_database;
mod isolation;
mod kits;
mod live_page;
mod payloads;
mod peer_processes;
mod producer;
mod queues;
mod receivers;
mod sender_operations;
mod shell;
mod statistics;
mod streams;
mod verifier_operations;
mod workloads;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    hookproof_runtime::daemon::raise_file_limit();
    let selected: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let sections: [(&str, futures_util::future::LocalBoxFuture<'_, ()>); _] = [
        ("streams", Box::pin(streams::compare_with_redis_streams())),
        ("senders", Box::pin(queues::compare_with_bullmq())),
        ("receivers", Box::pin(receivers::compare_receivers())),
        ("postgres", Box::pin(queues::compare_with_graphile_worker())),
        ("postgres-retries", Box::pin(queues::compare_retries_on_postgres())),
        ("postgres-latency", Box::pin(distant_database::measure_distant_database())),
        ("shapes", Box::pin(workloads::measure_workloads())),
        ("fan-out", Box::pin(workloads::measure_fan_out())),
        ("isolation", Box::pin(isolation::measure_isolation_on_sled())),
        ("postgres-isolation", Box::pin(isolation::measure_isolation_on_postgres())),
        ("stored", Box::pin(sender_operations::measure_sender_operations())),
        ("recorded", Box::pin(verifier_operations::measure_verifier_operations())),
        ("page", Box::pin(live_page::measure_live_page())),
        ("kits", Box::pin(kits::compare_kits())),
        ("payloads", Box::pin(payloads::measure_payload_sizes())),
        ("commands", Box::pin(commands::measure_commands())),
    ];
    let names = sections.each_ref().map(|(name, _)| *name);
    assert!(
        selected.iter().all(|name| names.contains(&name.as_str())),
        "the sections are {names:?}"
    );
    for (name, section) in sections {
        if selected.is_empty() || selected.iter().any(|selected| selected == name) {
            println!("\n{name}");
            section.await;
        }
    }
}
