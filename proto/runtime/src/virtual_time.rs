//! The time on which attempts are recorded and evaluated. It is real time plus an offset, which
//! stays zero unless a command runs its programs on the virtual clock.

use std::{
    ops::{Add, AddAssign, Sub},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
static OFFSET_NANOS: AtomicU64 = AtomicU64::new(0);
static STEPS: Notify = Notify::const_new();
static HOLDS: Mutex<Holds> = Mutex::new(Holds { active_count: 0, version: 0 });

struct Holds {
    active_count: usize,
    version: u64,
}

/// Unlike an [`Instant`], it includes the steps. A timeout that a step must not expire, and the
/// length of a stall, use `Instant`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VirtualInstant(Instant);

impl VirtualInstant {
    pub fn now() -> Self {
        Self::from_real(Instant::now())
    }

    /// No step may lie between `instant` and now.
    pub fn from_real(instant: Instant) -> Self {
        Self(instant + get_offset())
    }

    /// No step may lie between this and now.
    pub fn to_real(self) -> Instant {
        self.0.checked_sub(get_offset()).unwrap_or_else(Instant::now)
    }

    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    pub fn checked_sub(self, duration: Duration) -> Option<Self> {
        self.0.checked_sub(duration).map(Self)
    }
}

impl Add<Duration> for VirtualInstant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration)
    }
}

impl AddAssign<Duration> for VirtualInstant {
    fn add_assign(&mut self, duration: Duration) {
        self.0 += duration;
    }
}

impl Sub<Duration> for VirtualInstant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0 - duration)
    }
}

impl Sub for VirtualInstant {
    type Output = Duration;

    /// Returns zero if `earlier` is later.
    fn sub(self, earlier: Self) -> Duration {
        self.0 - earlier.0
    }
}

/// Allows steps for the rest of this process's life.
pub fn enable_steps() {
    IS_ENABLED.store(true, SeqCst);
}

pub fn are_steps_enabled() -> bool {
    IS_ENABLED.load(SeqCst)
}

/// Returns the sum of all steps.
pub fn get_offset() -> Duration {
    Duration::from_nanos(OFFSET_NANOS.load(SeqCst))
}

pub fn get_wall_time() -> SystemTime {
    SystemTime::now() + get_offset()
}

/// No step occurs while a value of this type exists.
pub struct ClockHold(());

/// Returns `None`, at no further cost, unless steps are enabled.
pub fn hold_clock() -> Option<ClockHold> {
    are_steps_enabled().then(|| {
        HOLDS.lock().active_count += 1;
        ClockHold(())
    })
}

impl Drop for ClockHold {
    fn drop(&mut self) {
        let mut holds = HOLDS.lock();
        holds.active_count -= 1;
        holds.version += 1;
    }
}

/// Returns a number that changes whenever a hold ends, or `None` during one.
pub fn get_hold_version() -> Option<u64> {
    let holds = HOLDS.lock();
    (holds.active_count == 0).then_some(holds.version)
}

/// Adds `step` to the offset and passes the sum to `propagate`, unless there has been a hold since
/// `hold_version`. Returns whether it did.
pub fn try_step(step: Duration, hold_version: u64, propagate: impl FnOnce(Duration)) -> bool {
    let holds = HOLDS.lock();
    if holds.active_count > 0 || holds.version != hold_version {
        return false;
    }
    OFFSET_NANOS.fetch_add(step.as_nanos() as u64, SeqCst);
    propagate(get_offset());
    STEPS.notify_waiters();
    true
}

pub async fn sleep_until(deadline: VirtualInstant) {
    if !are_steps_enabled() {
        return tokio::time::sleep_until(deadline.0.into()).await;
    }
    loop {
        // Created first, so that it also reports a step that occurs before it is polled.
        let step = STEPS.notified();
        let remaining = deadline - VirtualInstant::now();
        if remaining.is_zero() || tokio::time::timeout(remaining, step).await.is_err() {
            return;
        }
    }
}

/// Returns `None` if `deadline` passes before `task` completes.
pub async fn run_until<T>(deadline: VirtualInstant, task: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = task => Some(output),
        () = sleep_until(deadline) => None,
    }
}
