//! Chooses the length of the next step.
//!
//! An attempt arrives after the step that passed its timer, so an observed wait is never shorter
//! than the true one, and an early attempt is certainly early. The clock also stops at the end of
//! each window, so an attempt that is on time never appears late.

use std::{ops::Range, time::Duration};

use hookproof_clock::Timer;
use hookproof_runtime::virtual_time::VirtualInstant;

/// An early sender has this much real time to deliver its attempt before it would be on time.
const EARLY_MARGIN: Duration = Duration::from_millis(250);
/// The margin of a second stop, for a sender that is only slightly early.
const MIN_EARLY_MARGIN: Duration = Duration::from_millis(20);
/// A window that is further away is approached in several steps, which bounds an early wait.
const MAX_DIRECT_APPROACH: Duration = Duration::from_secs(10);
const MIN_GROWING_STEP: Duration = Duration::from_millis(50);
/// A sender may still be handling a response for this long, in waits of its own.
const REACTION_PERIOD: Duration = Duration::from_millis(100);
/// The same for timers that are not listed, which cannot be traced to a response.
const UNLISTED_REACTION_PERIOD: Duration = Duration::from_millis(500);
const CAUTIOUS_REACTION_PERIOD: Duration = Duration::from_secs(5);

/// Something that the programs are expected to do, usually an event's next attempt.
#[derive(Debug, Clone)]
pub struct Wait {
    /// The last attempt, from its arrival to its end, or only its arrival while it is open.
    pub attempt: Range<VirtualInstant>,
    /// The verifier holds a request, and has timers of its own for it.
    pub is_request_open: bool,
    /// When a retry or a timeout is expected. Outside them, steps grow with the elapsed time.
    pub windows: Vec<Range<VirtualInstant>>,
    pub early_tolerance: Duration,
    pub late_tolerance: Duration,
    /// The number of steps through one window.
    pub window_step_count: u32,
    /// The shortest step that is useful if there is no window.
    pub min_step: Duration,
    pub max_step: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Step {
    pub length: Duration,
    /// By how much a timer that the step passes can have expired before the step's end.
    pub resolution: Duration,
    /// The step ends at a time after which something is overdue.
    pub reaches_deadline: bool,
}

/// What the idle programs are waiting for.
pub struct Timers<'a> {
    pub listed: &'a [Timer],
    pub is_list_complete: bool,
}

impl Wait {
    /// A wait with no window, which starts at `started_at`.
    pub fn new(started_at: VirtualInstant) -> Self {
        Self {
            attempt: started_at..started_at,
            is_request_open: false,
            windows: Vec::new(),
            early_tolerance: Duration::ZERO,
            late_tolerance: Duration::ZERO,
            window_step_count: 16,
            min_step: Duration::ZERO,
            max_step: Duration::MAX,
        }
    }

    /// Returns the longest step that measures this wait precisely enough.
    fn compute_precise_step(&self, now: VirtualInstant) -> Duration {
        let steps = self.windows.iter().filter_map(|window| self.compute_window_step(window, now));
        let is_passed = |window: &&Range<_>| now >= window.end + self.late_tolerance;
        let passed_window = self.windows.iter().filter(is_passed).max_by_key(|window| window.end);
        let growing_step = match passed_window {
            // A retry that misses its window usually follows it closely, as when a sender polls.
            Some(window) => {
                let window_step = (window.end - window.start) / self.window_step_count;
                ((now - window.end) / 4).max(self.min_step.min(window_step))
            }
            None => ((now - self.attempt.end) / 4).max(self.min_step),
        }
        .max(MIN_GROWING_STEP);
        let step = match steps.min() {
            Some(step) if passed_window.is_none() || self.is_request_open => step,
            Some(step) => step.min(growing_step),
            None => growing_step,
        };
        match self.is_request_open {
            true => step.min(((now - self.attempt.start) / 20).max(MIN_GROWING_STEP)),
            false => step,
        }
    }

    /// Returns `None` once `window` and its late tolerance have passed.
    fn compute_window_step(
        &self,
        window: &Range<VirtualInstant>,
        now: VirtualInstant,
    ) -> Option<Duration> {
        let until_on_time = (window.start - now).saturating_sub(self.early_tolerance);
        if until_on_time > MAX_DIRECT_APPROACH {
            Some(until_on_time / 8 * 7)
        } else if until_on_time > EARLY_MARGIN * 2 {
            Some(until_on_time - EARLY_MARGIN)
        } else if until_on_time > MIN_EARLY_MARGIN * 2 {
            Some(until_on_time - MIN_EARLY_MARGIN)
        } else if now < window.end {
            let step = (window.end - window.start) / self.window_step_count;
            Some((window.start - now + step).min(window.end - now))
        } else {
            (now < window.end + self.late_tolerance).then(|| self.late_tolerance / 8)
        }
    }

    /// A step that passes an unlisted timer delays the arming of the next one by the excess. Returns
    /// the longest step whose excess is a small part of the lateness that is tolerated.
    fn compute_reaction_step(&self, now: VirtualInstant, is_cautious: bool) -> Duration {
        let (period, divisor) = if is_cautious {
            (CAUTIOUS_REACTION_PERIOD, 32)
        } else {
            (UNLISTED_REACTION_PERIOD, 8)
        };
        let elapsed = now - self.attempt.end;
        let step = elapsed.max(self.late_tolerance).max(REACTION_PERIOD) / divisor;
        let max_width = self.windows.iter().map(|window| window.end - window.start).max();
        // A timer that is armed after this delay expires late with any step.
        let max_delay = max_width.unwrap_or_default() + self.late_tolerance;
        if elapsed <= REACTION_PERIOD {
            step.min(REACTION_PERIOD / 4)
        } else if elapsed <= max_delay.min(period) {
            step
        } else {
            Duration::MAX
        }
    }

    /// Returns the step that must not be exceeded even if no timer expires during it.
    fn compute_max_step(&self, now: VirtualInstant) -> Duration {
        let deadlines = self.windows.iter().map(|window| window.end + self.late_tolerance);
        let step =
            match (deadlines.clone().filter(|deadline| *deadline > now).min(), deadlines.max()) {
                (Some(deadline), _) => deadline - now,
                // Time must not grow exponentially until the owner of an overdue wait ends it.
                (None, Some(deadline)) => {
                    (deadline - self.attempt.start).max(Duration::from_mins(1))
                }
                (None, None) => Duration::MAX,
            };
        step.min(self.max_step)
    }
}

/// `waits` is not empty. `is_cautious` allows for a sender that is slow to arm its timer.
pub fn choose_step(
    waits: &[Wait],
    timers: &Timers<'_>,
    now: VirtualInstant,
    is_cautious: bool,
) -> Step {
    let find_min = |compute: fn(&Wait, VirtualInstant) -> Duration| {
        waits.iter().map(|wait| compute(wait, now)).min().unwrap_or_default()
    };
    let max_length = find_min(Wait::compute_max_step);
    let mut length = find_min(Wait::compute_precise_step);

    let reaction_period = if is_cautious { CAUTIOUS_REACTION_PERIOD } else { REACTION_PERIOD };
    let is_reaction = |elapsed: Duration| {
        waits.iter().any(|wait| {
            (now - wait.attempt.end).saturating_sub(reaction_period) <= elapsed
                && elapsed <= now - wait.attempt.start + REACTION_PERIOD
        })
    };
    if !timers.is_list_complete {
        let steps = waits.iter().map(|wait| wait.compute_reaction_step(now, is_cautious));
        length = steps.fold(length, Duration::min);
    }
    // A long timer may be the wait itself, and one that an attempt caused may precede its arming.
    // Stopping for every timer would take a step for each poll of a queue.
    let precise_length = length;
    for timer in timers.listed {
        if timer.elapsed + timer.remaining >= precise_length || is_reaction(timer.elapsed) {
            length = length.min(timer.remaining);
        }
    }

    let first_expiry = match timers.is_list_complete {
        true => timers.listed.iter().map(|timer| timer.remaining).min().unwrap_or(Duration::MAX),
        false => Duration::ZERO,
    };
    if waits.iter().all(|wait| !wait.is_request_open) && max_length != Duration::MAX {
        length = length.max(first_expiry);
    }
    let length = length.min(max_length);
    Step {
        length,
        resolution: length.saturating_sub(first_expiry),
        reaches_deadline: length == max_length,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EARLY: Duration = Duration::from_millis(15);
    const LATE: Duration = Duration::from_millis(150);

    /// Steps until a sender's timer of `delay` has expired, and returns the observed wait, its
    /// resolution and the number of steps. Another timer expires every `poll_interval`.
    fn simulate_wait(
        window: Range<Duration>,
        delay: Duration,
        poll_interval: Option<Duration>,
    ) -> (Duration, Duration, usize) {
        let start = VirtualInstant::now();
        let wait = Wait {
            windows: vec![start + window.start..start + window.end],
            early_tolerance: EARLY,
            late_tolerance: LATE,
            ..Wait::new(start)
        };
        let mut elapsed = Duration::ZERO;
        for step_count in 1.. {
            let timer = match poll_interval {
                Some(remaining) => Timer { elapsed: Duration::ZERO, remaining },
                None => Timer { elapsed, remaining: delay - elapsed },
            };
            let timers = Timers { listed: &[timer], is_list_complete: true };
            let step = choose_step(std::slice::from_ref(&wait), &timers, start + elapsed, false);
            elapsed += step.length;
            if elapsed >= delay {
                return (elapsed, step.resolution, step_count);
            }
        }
        unreachable!()
    }

    #[test]
    fn observed_wait_is_on_the_same_side_of_each_bound_as_the_true_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let min = Duration::from_secs_f64(10_f64.powf(random.f64() * 6.0));
            let max = min.mul_f64(if random.bool() { 1.0 } else { 1.0 + random.f64() });
            let delay = match random.u8(..4) {
                0 => min.mul_f64(random.f64()).min(min - EARLY - EARLY_MARGIN * 2),
                1 => max + LATE + max.mul_f64(random.f64()),
                _ => min + (max - min).mul_f64(random.f64()),
            };
            let poll_interval = random.bool().then_some(Duration::from_millis(10));
            let (observed, resolution, step_count) = simulate_wait(min..max, delay, poll_interval);
            let case = format!("{min:?}..{max:?}: {delay:?} was observed as {observed:?}");
            assert_eq!(observed + EARLY < min, delay + EARLY < min, "{case}");
            assert_eq!(observed > max + LATE, delay > max + LATE, "{case}");
            assert!(observed - delay <= resolution + poll_interval.unwrap_or_default(), "{case}");
            assert!(step_count < 130, "{case} in {step_count} steps");
        }
    }

    #[test]
    fn steps_delay_an_unlisted_timer_by_a_fraction_of_the_late_tolerance() {
        let start = VirtualInstant::now();
        let due_at = start + Duration::from_hours(1);
        let waits =
            [Wait { windows: vec![due_at..due_at], late_tolerance: LATE, ..Wait::new(start) }];
        let timers = Timers { listed: &[], is_list_complete: false };
        for (is_cautious, max_length) in [(false, LATE / 8), (true, LATE / 16)] {
            let choose_length =
                |elapsed| choose_step(&waits, &timers, start + elapsed, is_cautious).length;
            for elapsed in [Duration::ZERO, LATE / 2, LATE] {
                assert!(choose_length(elapsed) <= max_length, "after {elapsed:?}");
            }
            assert!(choose_length(LATE * 2) > Duration::from_mins(1));
        }
    }

    #[test]
    fn step_after_a_missed_window_is_a_fraction_of_the_lateness() {
        let start = VirtualInstant::now();
        let [backoff, retry_after] = [300, 600].map(|seconds| start + Duration::from_secs(seconds));
        let timers = Timers { listed: &[], is_list_complete: false };
        for ends in [vec![backoff], vec![backoff, retry_after]] {
            let windows = ends.iter().map(|end| *end..*end).collect();
            let wait = Wait { windows, min_step: Duration::from_hours(1), ..Wait::new(start) };
            let step = choose_step(&[wait], &timers, backoff + Duration::from_secs(4), false);
            assert_eq!(step.length, Duration::from_secs(1), "with {} windows", ends.len());
        }
    }

    #[test]
    fn sleep_is_measured_exactly() {
        let (window, delay) = (Duration::from_secs(36_000), Duration::from_secs(35_000));
        assert_eq!(simulate_wait(window..window, delay, None), (delay, Duration::ZERO, 1));
    }

    #[test]
    fn step_does_not_pass_the_timeout_of_an_open_request() {
        let start = VirtualInstant::now();
        let wait = Wait { is_request_open: true, ..Wait::new(start) };
        let timers = Timers { listed: &[], is_list_complete: true };
        let step = choose_step(&[wait], &timers, start + Duration::from_secs(10), false);
        assert_eq!(step.length, Duration::from_millis(500));
    }
}
