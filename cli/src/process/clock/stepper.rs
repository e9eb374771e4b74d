//! The thread that advances the clock whenever every program is idle.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant, SystemTime},
};

use hookproof_clock::{Activity, ProcessClock, Timer, Unreached};
use hookproof_runtime::virtual_time::{self, VirtualInstant};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::steps::{Timers, Wait, choose_step};

const PAUSE_INTERVAL: Duration = Duration::from_millis(2);
const MAX_BUSY_DURATION: Duration = Duration::from_mins(1);
/// A search for unreached timers reads several files for each thread, so it is not done often.
const COVERAGE_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Returns `None` while it needs no step.
pub type WaitSource = Box<dyn FnMut() -> Option<Wait> + Send>;

pub struct TrackedEntry {
    pub read_wait: WaitSource,
    /// No step passes this time.
    pub limit: Option<SystemTime>,
    pub is_paused: bool,
}

pub struct Stepper {
    pub processes: ProcessClock,
    pub entries: Mutex<BTreeMap<u64, TrackedEntry>>,
    pub history: Mutex<History>,
    pub is_cautious: AtomicBool,
    pub is_stopped: AtomicBool,
    /// The program that never became idle.
    pub busy_program: SetOnce<String>,
}

pub struct History {
    /// The programs have done all that was due at this time.
    pub settled_at: SystemTime,
    /// In chronological order.
    pub steps: Vec<StepRecord>,
    pub unreached_timer: Option<Unreached>,
    pub foreign_server: Option<Unreached>,
    coverage_checked_at: Option<Instant>,
}

#[derive(Clone, Copy)]
pub struct StepRecord {
    /// A virtual time.
    pub ended_at: SystemTime,
    pub length: Duration,
    pub resolution: Duration,
}

impl Stepper {
    pub fn new(processes: ProcessClock) -> Self {
        let history = History {
            settled_at: virtual_time::get_wall_time(),
            steps: Vec::new(),
            unreached_timer: None,
            foreign_server: None,
            coverage_checked_at: None,
        };
        Self {
            processes,
            entries: Mutex::default(),
            history: history.into(),
            is_cautious: false.into(),
            is_stopped: false.into(),
            busy_program: SetOnce::new(),
        }
    }

    pub fn run_until_stopped(&self) {
        let mut scanned_version = None;
        let mut idle_at = Instant::now();
        while !self.is_stopped.load(SeqCst) {
            self.processes.fire_alarms();
            let is_needed = !self.entries.lock().is_empty();
            let Some(version) = virtual_time::get_hold_version().filter(|_| is_needed) else {
                idle_at = Instant::now();
                thread::sleep(PAUSE_INTERVAL);
                continue;
            };
            let scan_started_at = virtual_time::get_wall_time();
            match self.processes.scan_activity(scanned_version.replace(version) != Some(version)) {
                Activity::Busy { program: Some(program) }
                    if idle_at.elapsed() > MAX_BUSY_DURATION =>
                {
                    let _ = self.busy_program.set(program);
                }
                Activity::Busy { .. } => {}
                Activity::Idle { timers, has_unlisted_timers } => {
                    idle_at = Instant::now();
                    if !self.try_step(version, scan_started_at, &timers, has_unlisted_timers) {
                        thread::sleep(PAUSE_INTERVAL);
                    }
                }
            }
        }
    }

    /// Returns whether the next scan can follow at once.
    fn try_step(
        &self,
        hold_version: u64,
        scan_started_at: SystemTime,
        timers: &[Timer],
        has_unlisted_timers: bool,
    ) -> bool {
        let listed_at = VirtualInstant::now();
        let waits = self.read_waits();
        if virtual_time::get_hold_version() != Some(hold_version) {
            return true;
        }
        let mut history = self.history.lock();
        history.settled_at = scan_started_at;
        let timers = Timers { listed: timers, is_list_complete: !has_unlisted_timers };
        let step = choose_step(&waits, &timers, listed_at, self.is_cautious.load(SeqCst));
        let is_check_due = (history.coverage_checked_at)
            .is_none_or(|time| step.reaches_deadline && time.elapsed() > COVERAGE_CHECK_INTERVAL);
        if is_check_due && history.unreached_timer.is_none() && !step.length.is_zero() {
            history.unreached_timer = self.processes.find_unreached_timer();
            history.foreign_server =
                history.foreign_server.take().or_else(|| self.processes.find_foreign_server());
            history.coverage_checked_at = Some(Instant::now());
            return true;
        }
        // Real time has passed since the timers were listed, and can have expired one.
        let length = step.length.saturating_sub(listed_at.elapsed());
        if length.is_zero() {
            if history.steps.last().is_some_and(|last| !last.resolution.is_zero()) {
                history.record_step(Duration::ZERO, Duration::ZERO);
            }
            return !step.length.is_zero();
        }
        virtual_time::try_step(length, hold_version, |offset| {
            history.record_step(length, step.resolution);
            self.processes.set_offset(offset);
        });
        true
    }

    fn read_waits(&self) -> Vec<Wait> {
        let mut entries = self.entries.lock();
        let waits = entries.values_mut().filter(|entry| !entry.is_paused).filter_map(|entry| {
            let wait = (entry.read_wait)()?;
            let until_limit = entry.limit.map(|limit| {
                limit.duration_since(virtual_time::get_wall_time()).unwrap_or_default()
            });
            Some(Wait { max_step: wait.max_step.min(until_limit.unwrap_or(Duration::MAX)), ..wait })
        });
        waits.collect()
    }
}

impl History {
    fn record_step(&mut self, length: Duration, resolution: Duration) {
        self.steps.push(StepRecord { ended_at: virtual_time::get_wall_time(), length, resolution });
    }
}
