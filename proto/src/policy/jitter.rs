//! How a delay is randomised.

use std::{fmt, time::Duration};

use crate::{
    error::{ValidationError, parse_enum},
    time, v1,
};

const DEFAULT_RATIO: f64 = 0.2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Jitter {
    None,
    Ratio(f64),
    Full,
    Equal,
    Up(f64),
    /// Adds up to `amount`, which is multiplied by the failed attempt's number if `grows`.
    Added {
        amount: Duration,
        grows: bool,
    },
    /// `DelayStrategy::Decorrelated` draws the delay.
    Decorrelated,
}

impl Jitter {
    /// `has_default_delays` is true if `policy` sets no delay field. Only then is jitter the default.
    pub(super) fn from_proto(
        policy: &v1::RetryPolicy,
        has_default_delays: bool,
    ) -> Result<Self, ValidationError> {
        let amount = time::from_optional_proto("jitter_amount", policy.jitter_amount)?;
        let kind = match parse_enum("jitter", policy.jitter)? {
            v1::Jitter::Unspecified if amount.is_some() => v1::Jitter::Added,
            kind => kind,
        };
        if kind != v1::Jitter::Added && (amount.is_some() || policy.jitter_amount_grows) {
            let field = if amount.is_some() { "jitter_amount" } else { "jitter_amount_grows" };
            return Err(ValidationError::new(field, r#"has a meaning only for jitter "added""#));
        }
        let jitter = match (kind, policy.jitter_ratio) {
            (v1::Jitter::Up, Some(ratio)) if !(ratio.is_finite() && ratio >= 0.0) => {
                let problem = format!("{ratio} is not a number of at least 0; 20% is 0.2");
                return Err(ValidationError::new("jitter_ratio", problem));
            }
            (v1::Jitter::Up, ratio) => Self::Up(ratio.unwrap_or(DEFAULT_RATIO)),
            (_, Some(ratio)) if !(0.0..=1.0).contains(&ratio) => {
                let problem = format!("{ratio} is not between 0 and 1; 20% is 0.2");
                return Err(ValidationError::new("jitter_ratio", problem));
            }
            (v1::Jitter::Unspecified | v1::Jitter::Ratio, Some(ratio)) => Self::Ratio(ratio),
            (v1::Jitter::Ratio, None) => Self::Ratio(DEFAULT_RATIO),
            (v1::Jitter::Unspecified, None) if has_default_delays => Self::Ratio(DEFAULT_RATIO),
            (kind, Some(ratio)) if ratio != 0.0 => {
                let kind = kind.to_keyword();
                let problem = format!("{ratio} has no meaning for jitter {kind:?}; remove one");
                return Err(ValidationError::new("jitter_ratio", problem));
            }
            (v1::Jitter::Unspecified | v1::Jitter::None, _) => Self::None,
            (v1::Jitter::Full, _) => Self::Full,
            (v1::Jitter::Equal, _) => Self::Equal,
            (v1::Jitter::Added, _) => Self::Added {
                amount: amount.ok_or_else(|| {
                    ValidationError::new("jitter_amount", r#"is required for jitter "added""#)
                })?,
                grows: policy.jitter_amount_grows,
            },
            (v1::Jitter::Decorrelated, _) => {
                if policy.exponent.is_some() || !policy.schedule.is_empty() {
                    let problem = r#""decorrelated" derives its waits from base_delay and multiplier; remove exponent and schedule"#;
                    return Err(ValidationError::new("jitter", problem));
                }
                Self::Decorrelated
            }
        };
        if jitter != Self::None && !policy.windows.is_empty() {
            let field = if policy.jitter_ratio.is_some() { "jitter_ratio" } else { "jitter" };
            return Err(ValidationError::conflict(field, "windows"));
        }
        Ok(jitter)
    }

    pub(super) fn write_proto(self, policy: &mut v1::RetryPolicy) {
        let (kind, ratio) = match self {
            Self::None => (v1::Jitter::None, None),
            Self::Ratio(ratio) => (v1::Jitter::Ratio, Some(ratio)),
            Self::Full => (v1::Jitter::Full, None),
            Self::Equal => (v1::Jitter::Equal, None),
            Self::Up(ratio) => (v1::Jitter::Up, Some(ratio)),
            Self::Added { amount, grows } => {
                policy.jitter_amount = Some(time::to_proto(amount));
                policy.jitter_amount_grows = grows;
                (v1::Jitter::Added, None)
            }
            Self::Decorrelated => (v1::Jitter::Decorrelated, None),
        };
        policy.set_jitter(kind);
        policy.jitter_ratio = ratio;
    }

    /// Returns the multiplier that `draw`, from 0 to 1, selects. It never decreases with `draw`,
    /// and is 1 for the kinds that do not multiply a delay.
    pub fn compute_factor(self, draw: f64) -> f64 {
        match self {
            Self::None | Self::Added { .. } | Self::Decorrelated => 1.0,
            Self::Up(ratio) => 1.0 + ratio * draw,
            Self::Ratio(ratio) => 1.0 - ratio + 2.0 * ratio * draw,
            Self::Full => draw,
            Self::Equal => 0.5 + draw / 2.0,
        }
    }

    pub(super) fn randomize_delay(
        self,
        delay: Duration,
        failed_attempt: u32,
        draw: f64,
    ) -> Duration {
        match self {
            // Multiplying by 1.0 would round a long delay to the precision of an f64.
            Self::None => delay,
            Self::Added { amount, grows } => {
                let factor = if grows { f64::from(failed_attempt) } else { 1.0 };
                (delay + time::multiply_saturating(amount, factor * draw)).min(time::MAX_DURATION)
            }
            _ => time::multiply_saturating(delay, self.compute_factor(draw)),
        }
    }
}

impl fmt::Display for Jitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let to_percent = |ratio: f64| (ratio * 1000.0).round() / 10.0;
        match *self {
            Self::None => f.write_str("no jitter"),
            Self::Ratio(ratio) => write!(f, "jitter ±{}%", to_percent(ratio)),
            Self::Full => f.write_str("full jitter"),
            Self::Equal => f.write_str("equal jitter"),
            Self::Up(ratio) => write!(f, "jitter +{}%", to_percent(ratio)),
            Self::Added { amount, grows } => {
                write!(f, "jitter +{}{}", time::format(amount), if grows { " x n" } else { "" })
            }
            Self::Decorrelated => f.write_str("decorrelated jitter"),
        }
    }
}
