//! The shapes that a policy's delays can have. A new shape is a new variant here.

use std::{fmt, time::Duration};

use super::{jitter::Jitter, polynomial::Polynomial, window::Window};
use crate::{error::ValidationError, time, v1};

const DEFAULT_MAX_ATTEMPTS: u32 = 10;
const DEFAULT_BASE_DELAY: Duration = Duration::from_secs(5);
const DEFAULT_MULTIPLIER: f64 = 3.0;
const DEFAULT_MAX_DELAY: Duration = Duration::from_hours(10);
const MAX_DISPLAYED_DELAYS: usize = 12;

/// The lists are never empty, and their last item repeats.
#[derive(Debug, Clone, PartialEq)]
pub enum DelayStrategy {
    Backoff {
        base: Duration,
        multiplier: f64,
        cap: Duration,
        cap_after_jitter: bool,
    },
    Polynomial(Polynomial),
    /// Each delay is drawn from `base` to `multiplier` times the previous delay.
    Decorrelated {
        base: Duration,
        multiplier: f64,
        cap: Duration,
    },
    Schedule(Vec<Duration>),
    Windows(Vec<Window>),
}

impl DelayStrategy {
    pub(super) fn from_proto(policy: &v1::RetryPolicy) -> Result<Self, ValidationError> {
        if policy.exponent.is_none() {
            Polynomial::reject_fields(policy)?;
        }
        match (policy.schedule.is_empty(), policy.windows.is_empty()) {
            (true, true) if let Some(exponent) = policy.exponent => {
                Polynomial::from_proto(policy, exponent, DEFAULT_BASE_DELAY).map(Self::Polynomial)
            }
            (true, true) => parse_backoff(policy),
            (false, true) => parse_schedule(policy),
            (true, false) => parse_windows(policy),
            (false, false) => Err(ValidationError::conflict("windows", "schedule")),
        }
    }

    /// Whether `policy` sets no field that determines the length of a delay.
    pub(super) fn is_unset(policy: &v1::RetryPolicy) -> bool {
        find_backoff_field(policy).is_none()
            && policy.schedule.is_empty()
            && policy.windows.is_empty()
    }

    pub(super) fn write_proto(&self, policy: &mut v1::RetryPolicy) {
        match self {
            Self::Backoff { base, multiplier, cap, cap_after_jitter } => {
                policy.base_delay = Some(time::to_proto(*base));
                policy.multiplier = Some(*multiplier);
                policy.max_delay = Some(time::to_proto(*cap));
                policy.cap_after_jitter = *cap_after_jitter;
            }
            Self::Polynomial(polynomial) => polynomial.write_proto(policy),
            Self::Decorrelated { base, multiplier, cap } => {
                policy.base_delay = Some(time::to_proto(*base));
                policy.multiplier = Some(*multiplier);
                policy.max_delay = Some(time::to_proto(*cap));
            }
            Self::Schedule(delays) => {
                policy.schedule = delays.iter().copied().map(time::to_proto).collect();
            }
            Self::Windows(windows) => {
                policy.windows = windows.iter().copied().map(Window::to_proto).collect();
            }
        }
    }

    /// Returns the value of `max_attempts` for a policy that does not set it.
    pub(super) fn get_default_max_attempts(&self) -> u32 {
        match self {
            Self::Backoff { .. } | Self::Polynomial(_) | Self::Decorrelated { .. } => {
                DEFAULT_MAX_ATTEMPTS
            }
            Self::Schedule(delays) => delays.len() as u32 + 1,
            Self::Windows(windows) => windows.len() as u32 + 1,
        }
    }

    /// Returns the delay after `failed_attempt` (from 1) that `draw` (from 0 to 1) selects.
    /// Without `previous_delay`, the previous delay is taken to be the longest possible one.
    pub(super) fn compute_delay(
        &self,
        failed_attempt: u32,
        previous_delay: Option<Duration>,
        jitter: Jitter,
        draw: f64,
    ) -> Duration {
        let index = failed_attempt.saturating_sub(1) as usize;
        match self {
            Self::Backoff { base, multiplier, cap, cap_after_jitter } => {
                let uncapped = time::multiply_saturating(*base, multiplier.powf(index as f64));
                let delay = jitter.randomize_delay(uncapped.min(*cap), failed_attempt, draw);
                if *cap_after_jitter { delay.min(*cap) } else { delay }
            }
            Self::Polynomial(polynomial) => polynomial.compute_delay(failed_attempt, jitter, draw),
            Self::Decorrelated { base, multiplier, cap } => {
                let previous_delay = previous_delay.unwrap_or_else(|| {
                    time::multiply_saturating(*base, multiplier.powf(index as f64)).min(*cap)
                });
                let max = time::multiply_saturating(previous_delay.max(*base), *multiplier);
                Window { min: *base, max: max.max(*base) }.interpolate(draw).min(*cap)
            }
            Self::Schedule(delays) => {
                jitter.randomize_delay(get_or_last(delays, index), failed_attempt, draw)
            }
            Self::Windows(windows) => get_or_last(windows, index).interpolate(draw),
        }
    }

    /// Returns the delay after `failed_attempt` without jitter and without the cap, or `None` if
    /// no cap shortens that delay.
    pub fn compute_delay_above_cap(&self, failed_attempt: u32) -> Option<Duration> {
        match self {
            Self::Backoff { base, multiplier, cap, .. } => {
                let factor = multiplier.powf(f64::from(failed_attempt) - 1.0);
                let delay = time::multiply_saturating(*base, factor);
                (delay > *cap).then_some(delay)
            }
            Self::Polynomial(polynomial) => polynomial.compute_delay_above_cap(failed_attempt),
            Self::Decorrelated { .. } | Self::Schedule(_) | Self::Windows(_) => None,
        }
    }

    /// Whether the cap shortens the delay after `failed_attempt`.
    pub fn is_capped(&self, failed_attempt: u32) -> bool {
        self.compute_delay_above_cap(failed_attempt).is_some()
    }

    /// Whether delays must be distributed uniformly over their window. Otherwise a window is only
    /// a pair of bounds, and a sender may always choose the same delay within it.
    pub fn has_uniform_distribution(&self) -> bool {
        match self {
            Self::Backoff { .. } | Self::Polynomial(_) | Self::Schedule(_) => true,
            Self::Decorrelated { .. } | Self::Windows(_) => false,
        }
    }
}

impl fmt::Display for DelayStrategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Polynomial(polynomial) => polynomial.fmt(f),
            Self::Backoff { base, multiplier, cap, .. }
            | Self::Decorrelated { base, multiplier, cap } => {
                write!(f, "{} x{multiplier} up to {}", time::format(*base), time::format(*cap))
            }
            Self::Schedule(delays) => write_list(f, delays, |delay| time::format(*delay)),
            Self::Windows(windows) => write_list(f, windows, Window::to_string),
        }
    }
}

fn write_list<T>(
    f: &mut fmt::Formatter<'_>,
    items: &[T],
    format_item: impl Fn(&T) -> String,
) -> fmt::Result {
    let displayed: Vec<_> = items.iter().take(MAX_DISPLAYED_DELAYS).map(format_item).collect();
    let ellipsis = if items.len() > MAX_DISPLAYED_DELAYS { ", …" } else { "" };
    write!(f, "{}{ellipsis}", displayed.join(", "))
}

fn get_or_last<T: Copy>(items: &[T], index: usize) -> T {
    items[index.min(items.len() - 1)]
}

fn parse_backoff(policy: &v1::RetryPolicy) -> Result<DelayStrategy, ValidationError> {
    let multiplier = policy.multiplier.unwrap_or(DEFAULT_MULTIPLIER);
    if !(multiplier.is_finite() && multiplier >= 1.0) {
        let problem =
            format!("{multiplier} is not a number of at least 1; 1 keeps the wait constant");
        return Err(ValidationError::new("multiplier", problem));
    }
    let base = time::from_optional_proto("base_delay", policy.base_delay)?;
    let cap = time::from_optional_proto("max_delay", policy.max_delay)?;
    let (base, cap) = (base.unwrap_or(DEFAULT_BASE_DELAY), cap.unwrap_or(DEFAULT_MAX_DELAY));
    Ok(if policy.jitter() == v1::Jitter::Decorrelated {
        DelayStrategy::Decorrelated { base, multiplier, cap }
    } else {
        DelayStrategy::Backoff { base, multiplier, cap, cap_after_jitter: policy.cap_after_jitter }
    })
}

fn parse_schedule(policy: &v1::RetryPolicy) -> Result<DelayStrategy, ValidationError> {
    reject_backoff_fields(policy, "schedule")?;
    let delays = (policy.schedule.iter().enumerate())
        .map(|(index, delay)| time::from_proto(&format!("schedule[{index}]"), *delay));
    Ok(DelayStrategy::Schedule(delays.collect::<Result<_, _>>()?))
}

fn parse_windows(policy: &v1::RetryPolicy) -> Result<DelayStrategy, ValidationError> {
    reject_backoff_fields(policy, "windows")?;
    let windows = policy.windows.iter().enumerate().map(|(index, window)| {
        Window::from_proto(window).map_err(|error| error.nest_in(format!("windows[{index}]")))
    });
    Ok(DelayStrategy::Windows(windows.collect::<Result<_, _>>()?))
}

fn reject_backoff_fields(
    policy: &v1::RetryPolicy,
    list_field: &str,
) -> Result<(), ValidationError> {
    match find_backoff_field(policy) {
        Some(field) => Err(ValidationError::conflict(field, list_field)),
        None if policy.cap_after_jitter => {
            Err(ValidationError::conflict("cap_after_jitter", list_field))
        }
        None => Ok(()),
    }
}

/// Returns the name of the first field of a formula that `policy` sets.
fn find_backoff_field(policy: &v1::RetryPolicy) -> Option<&'static str> {
    let fields = [
        ("base_delay", policy.base_delay.is_some()),
        ("multiplier", policy.multiplier.is_some()),
        ("exponent", policy.exponent.is_some()),
        ("max_delay", policy.max_delay.is_some()),
    ];
    fields.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
}
