//! `with-postgres COMMAND...` runs a command with `TEST_DATABASE_URL` set to a temporary
//! PostgreSQL server, then stops the server and exits with the command's status.
//! `POSTGRES_BIN` names the directory of `initdb` if that is not on `PATH`.

use std::{env, os::unix::process::ExitStatusExt, process::ExitCode};

use anyhow::Context;
use hookproof_integration_tests::{postgres::PostgresServer, send_signal};
use rustix::process::Signal;
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<ExitCode> {
    let mut arguments = env::args_os().skip(1);
    let program = arguments.next().context("usage: with-postgres COMMAND...")?;
    // The server runs in its own session, so it would outlive this process if a signal killed it.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;

    let server = PostgresServer::start(None);
    let mut child = Command::new(&program)
        .args(arguments)
        .env("TEST_DATABASE_URL", &server.url)
        .spawn()
        .with_context(|| format!("cannot run {}", program.display()))?;
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            _ = interrupt.recv() => send_signal(&child, Signal::INT),
            _ = terminate.recv() => send_signal(&child, Signal::TERM),
        }
    };
    // Like a shell, report death by signal N as 128 + N.
    let exit_code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default());
    Ok(ExitCode::from(exit_code as u8))
}
