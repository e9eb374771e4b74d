//! The commands that need no running daemon, each on a small file and a large one.

use std::{fs, path::Path};

use hookproof_integration_tests::Process;
use tokio::process::Command;

use crate::{shell::Shell, statistics::*};

const PACKAGE_DIRECTORY: &str = env!("CARGO_MANIFEST_DIR");

pub async fn measure_commands() {
    let mut table = ResultTable::default();
    let shell = Shell::new(&[]);
    let mut billing = Command::new("python3");
    billing.arg(Path::new(PACKAGE_DIRECTORY).join("fixtures/receivers/billing.py")).args([
        "--port",
        "0",
        "--database",
    ]);
    let receiver = Process::start(billing.arg(shell.write_file("billing.db", ""))).await;
    for (name, attempts, events) in [("small", 4, 2), ("large", 100, 6)] {
        table.add_column(name);
        if name == "small" {
            shell.measure_command(&mut table, "up", "-- true").await;
            shell.measure_command(&mut table, "init", "audit new-{n}.toml").await;
            shell.measure_command(&mut table, "completions", "bash").await;
        }
        let build_contract = |attempts| {
            format!("[policy]\nmax_attempts = {attempts}\nschedule = ['20ms']\nretry_on = ['5xx']")
        };
        shell.write_file("contract.toml", build_contract(attempts * attempts));
        shell.measure_command(&mut table, "plan", "contract.toml").await;
        shell.write_file("contract.toml", build_contract(attempts));
        shell.write_file("drill.toml", build_drill_file(receiver.get_address("http"), events));
        for line in
            ["audit contract.toml", "audit contract.toml --html report.html", "drill drill.toml"]
        {
            table.set_cell(
                &format!("`{line}`"),
                measure_median_ms(3, async || drop(shell.run_line(line).await)).await,
            );
        }
    }
    table.print_table();
}

/// Builds the reference receiver's drill file without its hooks, extended with updates to `events`
/// events.
fn build_drill_file(address: &str, events: usize) -> String {
    let file =
        fs::read_to_string(Path::new(PACKAGE_DIRECTORY).join("fixtures/receivers/billing.toml"))
            .expect("a file");
    let (file, _) = file.split_once("[hooks]").expect("hooks");
    let update =
        &file[file.rfind("[[events]]").expect("events")..file.find("[probe]").expect("a probe")];
    let build_update = |number| {
        update
            .replace(":10", &format!(":1{number}"))
            .replace("past_due", &format!("state_{number}"))
    };
    (file.to_owned() + &String::from_iter((2..events).map(build_update)))
        .replace("127.0.0.1:3000", address)
}
