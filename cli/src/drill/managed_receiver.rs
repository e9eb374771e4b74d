//! Runs the receiver that a file's `[receiver]` table describes.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, anyhow, ensure};
use tokio::net::{TcpStream, lookup_host};
use toml::de::DeTable;

use super::file::Drill;
use crate::{
    config::file::normalize_text,
    process::{
        clock::{VirtualClock, build_unreached_error},
        managed::ManagedProcess,
    },
    report::Reporter,
};

const PORT_PLACEHOLDERS: [&str; 2] = ["{{port}}", "{{ port }}"];

/// If the drill file `text` has a `[receiver]` table, selects a free port, replaces `{{port}}` with
/// it, and returns it. In any other file that text may be part of a payload.
pub fn assign_port(text: &mut String) -> anyhow::Result<Option<u16>> {
    let has_receiver = DeTable::parse(&normalize_text(text)).is_ok_and(|root| {
        root.get_ref().keys().any(|key| key.get_ref().eq_ignore_ascii_case("receiver"))
    });
    if !has_receiver {
        return Ok(None);
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let port = listener.context("cannot find a free port for the receiver")?.local_addr()?.port();
    for placeholder in PORT_PLACEHOLDERS {
        *text = text.replace(placeholder, &port.to_string());
    }
    Ok(Some(port))
}

/// Returns when the receiver is ready, or `None` if the file has no `[receiver]` table. It
/// gets `env` and `PORT`.
pub async fn start_receiver(
    drill: &Drill,
    port: Option<u16>,
    clock: Option<&VirtualClock>,
    mut env: Vec<(String, String)>,
) -> anyhow::Result<Option<ManagedProcess>> {
    let (Some(config), Some(port)) = (&drill.receiver, port) else { return Ok(None) };
    let authority = drill.format_authority();
    let addresses =
        lookup_host(&authority).await.with_context(|| format!("cannot resolve {authority}"))?;
    // `localhost` has an address of each family, and most servers listen on IPv4.
    let address = addresses.min_by_key(|address| address.is_ipv6());
    ensure!(
        config.start.is_none() || TcpStream::connect(&authority).await.is_err(),
        "another process is listening on {authority}, so the drill would not test the one that \
         receiver.start runs; stop it, or use {{{{port}}}} in url"
    );
    env.push(("PORT".into(), port.to_string()));
    let process = ManagedProcess::start_program(config.clone(), env, address)?;
    if let Err(error) = process.wait_until_ready().await {
        return Err(append_output_to_error(&process, error.into()));
    }
    if let (Some(clock), Some(address)) = (clock, address) {
        let coverage = clock.get_processes().check_server(address.port());
        coverage.map_err(|cause| build_unreached_error("the receiver", cause))?;
    }
    Ok(Some(process))
}

/// Adds the end of the receiver's output to the first failed check, and to any error in `result`.
pub fn attach_output(
    process: &ManagedProcess,
    report: &Reporter,
    result: anyhow::Result<()>,
) -> anyhow::Result<()> {
    let has_failure =
        process.format_output_tail().is_some_and(|tail| report.append_to_first_failure(&tail));
    match result {
        Err(error) => Err(append_output_to_error(process, error)),
        Ok(()) if has_failure => Ok(()),
        Ok(()) => Ok(process.check_alive()?),
    }
}

fn append_output_to_error(process: &ManagedProcess, error: anyhow::Error) -> anyhow::Error {
    match (process.check_alive(), process.format_output_tail()) {
        // The exit has probably caused `error`, and its message has the output.
        (Err(exit), _) => exit.into(),
        (Ok(()), Some(tail)) => anyhow!("{error:#}\n{tail}"),
        (Ok(()), None) => error,
    }
}
