//! The virtual clock of the programs that a command starts. Time passes at its normal rate, and
//! also advances in steps while some wait is tracked and every program is idle.

mod stepper;
mod steps;

use std::{
    cell::Cell,
    ops::Range,
    sync::{Arc, atomic::Ordering::SeqCst},
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use anyhow::anyhow;
use hookproof_clock::{ProcessClock, Unreached};
use hookproof_runtime::virtual_time::{self, VirtualInstant};
use tokio::time::sleep;

use self::stepper::{Stepper, TrackedEntry};
pub use self::steps::Wait;
use super::{clock_variables::set_clock_variables, shell::WATCHDOG_COMMAND};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Ends each error of the clock.
const ALTERNATIVE: &str =
    "Otherwise remove clock = \"virtual\", and give the program shorter waits in test";

/// Drop it after the programs have been killed.
pub struct VirtualClock {
    stepper: Arc<Stepper>,
    thread: Option<JoinHandle<()>>,
    next_entry_id: Cell<u64>,
}

/// The clock steps toward the end of this wait until the value is dropped.
pub struct TrackedWait<'a> {
    stepper: &'a Stepper,
    id: u64,
}

impl VirtualClock {
    /// Applies to each command that this thread starts from now on. A process can call it once.
    pub fn start() -> anyhow::Result<Self> {
        let is_watchdog = |arguments: &[u8]| {
            arguments
                .strip_suffix(b"\0")
                .is_some_and(|rest| rest.ends_with(WATCHDOG_COMMAND.as_bytes()))
        };
        let processes =
            ProcessClock::new(is_watchdog).map_err(|error| anyhow!("{error}. {ALTERNATIVE}"))?;
        set_clock_variables(processes.list_variables());
        virtual_time::enable_steps();
        let stepper = Arc::new(Stepper::new(processes));
        let shared = stepper.clone();
        let thread = thread::Builder::new()
            .name("clock".into())
            .spawn(move || shared.run_until_stopped())?;
        Ok(Self { stepper, thread: Some(thread), next_entry_id: Cell::new(0) })
    }

    pub fn get_processes(&self) -> &ProcessClock {
        &self.stepper.processes
    }

    /// `read_wait` is called on another thread before each step. It returns `None` while it needs
    /// no step.
    pub fn track_wait(
        &self,
        read_wait: impl FnMut() -> Option<Wait> + Send + 'static,
    ) -> TrackedWait<'_> {
        let _hold = virtual_time::hold_clock();
        let id = self.next_entry_id.replace(self.next_entry_id.get() + 1);
        self.stepper.entries.lock().insert(
            id,
            TrackedEntry { read_wait: Box::new(read_wait), limit: None, is_paused: false },
        );
        TrackedWait { stepper: &self.stepper, id }
    }

    /// Returns when the programs have done all that is due within `duration`. The steps grow, so
    /// a periodic job runs several times, but not at each of its intervals.
    pub async fn advance_by(&self, duration: Duration) {
        let started_at = VirtualInstant::now();
        let (end, wall_end) = (started_at + duration, virtual_time::get_wall_time() + duration);
        let _wait = self.track_wait(move || {
            Some(Wait { max_step: end - VirtualInstant::now(), ..Wait::new(started_at) })
        });
        while self.get_settled_time() < wall_end {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns a time at which the programs had done all that was due. Unlike the current time, it
    /// shows that an attempt is missing. It advances only while some wait is tracked.
    pub fn get_settled_time(&self) -> SystemTime {
        self.stepper.history.lock().settled_at
    }

    /// Makes the steps after each attempt short, at the cost of many more steps.
    pub fn set_cautious(&self, is_cautious: bool) {
        self.stepper.is_cautious.store(is_cautious, SeqCst);
    }

    /// Returns how much shorter than observed the wait can be that spans these virtual times.
    pub fn get_resolution(&self, span: Range<SystemTime>) -> Duration {
        let steps = &self.stepper.history.lock().steps;
        let last = steps[..steps.partition_point(|step| step.ended_at <= span.end)].last();
        last.filter(|step| step.ended_at > span.start)
            .map_or(Duration::ZERO, |step| step.resolution)
    }

    /// Returns how much of the span between these virtual times was skipped.
    pub fn sum_steps(&self, span: Range<SystemTime>) -> Duration {
        let steps = &self.stepper.history.lock().steps;
        let find_index = |time| steps.partition_point(|step| step.ended_at <= time);
        let range = find_index(span.start)..find_index(span.end.max(span.start));
        steps[range].iter().map(|step| step.length).sum()
    }

    /// Returns a timer on real time that some program was waiting for at a step.
    pub fn get_unreached_timer(&self) -> Option<Unreached> {
        self.stepper.history.lock().unreached_timer.clone()
    }

    /// Returns a server that some program was connected to at a step, and that is on real time.
    pub fn get_foreign_server(&self) -> Option<Unreached> {
        self.stepper.history.lock().foreign_server.clone()
    }

    /// Runs `task`, and fails if a program keeps the clock from advancing.
    pub async fn run_while_advancing<T>(
        &self,
        task: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        tokio::select! {
            result = task => result,
            program = self.stepper.busy_program.wait() => Err(anyhow!(
                "the virtual clock advances only while every program is idle, and {program} has been \
                 running for a minute. Make it block while it waits. {ALTERNATIVE}"
            )),
        }
    }
}

/// `subject` names the program, such as "the sender".
pub fn build_unreached_error(subject: &str, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "no verdict, because the virtual clock does not reach {subject}: {cause}. It reaches Go \
         programs and those that use glibc, if Hookproof starts them and their Redis or database. \
         {ALTERNATIVE}"
    )
}

impl Drop for VirtualClock {
    fn drop(&mut self) {
        self.stepper.is_stopped.store(true, SeqCst);
        // The thread shares the temporary files, which must be removed before this process exits.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl TrackedWait<'_> {
    /// A paused wait neither causes nor limits a step.
    pub fn set_paused(&self, is_paused: bool) {
        if let Some(entry) = self.stepper.entries.lock().get_mut(&self.id) {
            entry.is_paused = is_paused;
        }
    }

    /// No step passes `limit`, so that the owner can act at that time.
    pub fn set_limit(&self, limit: SystemTime) {
        if let Some(entry) = self.stepper.entries.lock().get_mut(&self.id) {
            entry.limit = Some(limit);
        }
    }
}

impl Drop for TrackedWait<'_> {
    fn drop(&mut self) {
        self.stepper.entries.lock().remove(&self.id);
    }
}
