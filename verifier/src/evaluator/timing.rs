//! The time of an evaluation, and the intervals that excuse lateness.

use std::time::Duration;

use hookproof_runtime::stall_intervals::StallIntervals;
use hookproof_runtime::virtual_time::VirtualInstant;

/// A sender can start its retry timer this long before it closes the abandoned connection.
pub const MAX_DISCONNECT_LAG: Duration = Duration::from_millis(50);

pub struct TimingContext {
    pub now: VirtualInstant,
    /// The intervals in which the verifier's own thread did not run.
    pub stalls: StallIntervals,
    /// The intervals in which the followed sender was unreachable.
    pub outages: StallIntervals,
}
