//! The threads that read a shared database, so that no read delays a commit.

use std::{io, iter, mem, sync::mpsc, thread};

use super::command::{Command, PendingRead};
use crate::repository::Repository;

/// Selects the connection of a read. The embedded store runs both kinds between its commits.
#[derive(Clone, Copy)]
pub(super) enum ReadKind {
    /// A call or an attempt is waiting for it.
    Foreground,
    /// It serves a stream or a periodic task, whose number must not delay a call.
    Background,
}

/// A read-only repository for each [`ReadKind`].
pub struct ReadRepositories {
    pub foreground: Repository,
    pub background: Repository,
}

#[derive(Clone)]
pub(super) struct Readers {
    foreground: mpsc::Sender<PendingRead>,
    background: mpsc::Sender<PendingRead>,
}

impl Readers {
    /// The threads end when every clone of the result has been dropped.
    pub fn start(
        repositories: ReadRepositories,
        commands: &mpsc::Sender<Command>,
    ) -> io::Result<Self> {
        Ok(Self {
            foreground: start_reader(repositories.foreground, commands.clone())?,
            background: start_reader(repositories.background, commands.clone())?,
        })
    }

    pub fn submit_read(&self, kind: ReadKind, read: PendingRead) {
        let _ = match kind {
            ReadKind::Foreground => self.foreground.send(read),
            ReadKind::Background => self.background.send(read),
        };
    }
}

fn start_reader(
    mut repository: Repository,
    commands: mpsc::Sender<Command>,
) -> io::Result<mpsc::Sender<PendingRead>> {
    let (sender, reads) = mpsc::channel::<PendingRead>();
    let log_dispatcher = tracing::dispatcher::get_default(Clone::clone);
    thread::Builder::new().name("store-reader".into()).spawn(move || {
        let _log_guard = tracing::dispatcher::set_default(&log_dispatcher);
        let mut is_failing = false;
        while let Ok(first_read) = reads.recv() {
            // The batch is complete before its first query, so no read gets rows older than itself.
            let batch = Vec::from_iter(iter::once(first_read).chain(reads.try_iter()));
            repository.share_log_reads(|repository| {
                for read in batch {
                    match read(repository) {
                        Ok(()) => is_failing = false,
                        Err(error) if error.is_transient() => {
                            if !mem::replace(&mut is_failing, true) {
                                tracing::warn!(%error, "a connection for reads failed");
                            }
                        }
                        // The worker stops the daemon, as it does after a read of its own.
                        Err(error) => {
                            let _ = commands.send(Command::Read(Box::new(|_| Err(error))));
                        }
                    }
                }
            });
        }
    })?;
    Ok(sender)
}
