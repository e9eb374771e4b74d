//! Determines whether every thread is blocked. A step before that could precede the arming of a
//! timer, or expire the timeout of a request that is in progress.

use std::{
    fs::File,
    io::Read,
    sync::atomic::{AtomicI64, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use memchr::memmem;

use super::process_tree::{ProcessTree, Thread, describe_process, list_own_threads};
use crate::{
    shared_state::{NANOS_PER_SECOND, SharedState},
    types::{Activity, Timer},
};

const POLL_INTERVAL: Duration = Duration::from_micros(250);
/// A scan waits this long for each thread to block.
const BLOCK_TIMEOUT: Duration = Duration::from_millis(50);
/// Threads with periodic timers can make every scan differ. They count as idle after this many
/// consecutive scans that found each thread blocked, if those took [`MIN_NOISY_DURATION`].
const MAX_NOISY_SCANS: u32 = 6;
const MIN_NOISY_DURATION: Duration = Duration::from_millis(15);

/// Changes whenever a thread runs, except between the slices of one timed wait.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Exited,
    TimedWait { started_at: i64, deadline: i64 },
    ContextSwitches(u64),
}

#[derive(Default)]
pub struct ActivityScanner {
    previous: Vec<(Thread, Progress)>,
    /// Whether `previous` equalled the scan before it. No thread can have been created since then
    /// without a change in another, so the tree need not be listed again.
    is_stable: bool,
    /// When the consecutive scans that found each thread blocked began, and their number.
    blocked_scans: Option<(Instant, u32)>,
}

#[allow(unsafe_code, reason = "std does not expose the value of an Instant")]
pub fn read_monotonic_time(state: &SharedState) -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec * NANOS_PER_SECOND + time.tv_nsec + state.offset.load(SeqCst)
}

impl ActivityScanner {
    pub fn scan_threads(
        &mut self,
        tree: &ProcessTree,
        state: &SharedState,
        has_new_input: bool,
        has_unlisted_timers: bool,
    ) -> Activity {
        let threads = if self.is_stable && !has_new_input {
            self.previous.iter().map(|(thread, _)| *thread).collect()
        } else {
            tree.list_threads()
        };
        let (noise_start, scan_count) = (self.blocked_scans.take().filter(|_| !has_new_input))
            .unwrap_or_else(|| (Instant::now(), 0));
        self.is_stable = false;
        let current = match wait_for_threads(state, &threads) {
            Ok(current) => current,
            Err(thread) => {
                return Activity::Busy { program: Some(describe_process(thread.process_id)) };
            }
        };
        // A thread that was killed in a wait has not cleared its slot, and its id can be reused.
        for (thread, progress) in &self.previous {
            let is_listed =
                |entry: &(Thread, Progress)| entry.0 == *thread && entry.1 != Progress::Exited;
            if matches!(progress, Progress::TimedWait { .. }) && !current.iter().any(is_listed) {
                state.get_wait_slot(thread.id).deadline.store(0, SeqCst);
            }
        }
        self.is_stable = current == self.previous && !has_new_input;
        self.previous = current;
        let is_noise = scan_count >= MAX_NOISY_SCANS && noise_start.elapsed() >= MIN_NOISY_DURATION;
        if self.is_stable || is_noise {
            return Activity::Idle { timers: self.list_timers(state), has_unlisted_timers };
        }
        self.blocked_scans = Some((noise_start, scan_count + 1));
        Activity::Busy { program: None }
    }

    fn list_timers(&self, state: &SharedState) -> Vec<Timer> {
        let waits = self.previous.iter().map(|(thread, _)| state.get_wait_slot(thread.id));
        let waits = waits.map(|slot| (&slot.started_at, &slot.deadline));
        let alarms = state.alarms.iter().map(|slot| (&slot.started_at, &slot.deadline));
        let now = read_monotonic_time(state);
        let to_duration = |nanos: i64| Duration::from_nanos(nanos.max(0) as u64);
        let read_timer = |(started_at, deadline): (&AtomicI64, &AtomicI64)| {
            let deadline = Some(deadline.load(SeqCst)).filter(|deadline| *deadline != 0)?;
            Some(Timer {
                elapsed: to_duration(now.saturating_sub(started_at.load(SeqCst))),
                remaining: to_duration(deadline.saturating_sub(now)),
            })
        };
        waits.chain(alarms).filter_map(read_timer).collect()
    }
}

/// Returns the progress of each of `threads` once it has blocked, or else one that has not.
fn wait_for_threads(
    state: &SharedState,
    threads: &[Thread],
) -> Result<Vec<(Thread, Progress)>, Thread> {
    let wait = |thread: &Thread| Ok((*thread, wait_until_blocked(state, *thread).ok_or(*thread)?));
    let progress = threads.iter().map(wait).collect::<Result<_, Thread>>()?;
    // This process may have a request to read. Its threads have periodic timers, so their progress
    // means nothing.
    let current_thread = std::fs::read_link("/proc/thread-self").unwrap_or_default();
    for thread in list_own_threads() {
        if !current_thread.ends_with(thread.id.to_string()) {
            wait(&thread)?;
        }
    }
    Ok(progress)
}

fn wait_until_blocked(state: &SharedState, thread: Thread) -> Option<Progress> {
    let slot = state.get_wait_slot(thread.id);
    let timeout_at = Instant::now() + BLOCK_TIMEOUT;
    let mut has_run = false;
    loop {
        let (started_at, deadline) = (slot.started_at.load(SeqCst), slot.deadline.load(SeqCst));
        let Some((is_blocked, context_switches)) = read_status(thread) else {
            return Some(Progress::Exited);
        };
        has_run |= !is_blocked;
        if is_blocked && slot.deadline.load(SeqCst) == deadline {
            if deadline == 0 {
                return Some(Progress::ContextSwitches(context_switches));
            } else if deadline > read_monotonic_time(state) {
                return Some(Progress::TimedWait { started_at, deadline });
            }
        }
        if Instant::now() >= timeout_at {
            // The thread left its wait by longjmp, or needs a mutex before it can return.
            if !has_run {
                let _ = slot.deadline.compare_exchange(deadline, 0, SeqCst, SeqCst);
            }
            return None;
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Returns whether the thread is blocked, and its number of voluntary context switches. Returns
/// `None` if it has exited. This runs for every thread at every step, so it parses only two lines.
pub fn read_status(thread: Thread) -> Option<(bool, u64)> {
    let mut buffer = [0; 8192];
    let size = File::open(thread.format_path("status")).ok()?.read(&mut buffer).ok()?;
    let find_value = |key: &[u8]| {
        let rest = &buffer[memmem::find(&buffer[..size], key)? + key.len()..size];
        str::from_utf8(rest.split(|byte| *byte == b'\n').next()?).ok()
    };
    let state = find_value(b"\nState:\t").filter(|state| !state.starts_with(['Z', 'X']))?;
    let switches = find_value(b"\nvoluntary_ctxt_switches:\t").and_then(|text| text.parse().ok());
    // A thread in state D waits for the disk, which takes real time.
    Some((!state.starts_with(['R', 'D']), switches.unwrap_or_default()))
}
