//! The signals that request a shutdown.

use std::{io, process::ExitCode};

use futures_util::future::select_all;
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

const SHUTDOWN_SIGNALS: [Signal; 8] = [
    Signal::INT,
    Signal::TERM,
    Signal::HUP,
    Signal::QUIT,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::XCPU,
];

struct ShutdownSignals {
    /// One for each of [`SHUTDOWN_SIGNALS`], in the same order.
    listeners: Vec<unix::Signal>,
}

impl ShutdownSignals {
    /// After this call, the signals no longer terminate the process, even if the value is dropped.
    fn install_handlers() -> io::Result<Self> {
        let listeners = SHUTDOWN_SIGNALS
            .iter()
            .map(|signal| unix::signal(SignalKind::from_raw(signal.as_raw())));
        Ok(Self { listeners: listeners.collect::<io::Result<_>>()? })
    }

    async fn wait_for_signal(&mut self) -> Signal {
        let receivers = self.listeners.iter_mut().map(|listener| Box::pin(listener.recv()));
        let (_, index, _) = select_all(receivers).await;
        SHUTDOWN_SIGNALS[index]
    }
}

/// Returns the exit status that a shell reports for a process that `signal` terminated.
pub fn to_exit_code(signal: i32) -> ExitCode {
    (128 + signal as u8).into()
}

/// Drops `task` on a shutdown signal, so that its destructors kill its child processes and remove
/// its temporary store.
pub async fn run_until_signal(
    task: impl Future<Output = anyhow::Result<ExitCode>>,
) -> anyhow::Result<ExitCode> {
    let mut signals = ShutdownSignals::install_handlers()?;
    tokio::select! {
        result = task => result,
        signal = signals.wait_for_signal() => Ok(to_exit_code(signal.as_raw())),
    }
}
