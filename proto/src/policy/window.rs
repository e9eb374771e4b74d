//! The range of delays that a policy allows before one retry.

use std::{fmt, time::Duration};

use crate::{error::ValidationError, time, v1};

/// Both ends are inclusive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub min: Duration,
    pub max: Duration,
}

impl Window {
    pub(super) fn from_proto(window: &v1::Window) -> Result<Self, ValidationError> {
        let min = time::from_optional_proto("min", window.min)?.unwrap_or_default();
        let max = time::from_optional_proto("max", window.max)?
            .ok_or_else(|| ValidationError::new("max", "is required"))?;
        if min > max {
            let (min, max) = (time::format(min), time::format(max));
            return Err(ValidationError::new("min", format!("{min} is above max, {max}")));
        }
        Ok(Self { min, max })
    }

    pub fn to_proto(self) -> v1::Window {
        v1::Window { min: Some(time::to_proto(self.min)), max: Some(time::to_proto(self.max)) }
    }

    pub fn get_width(self) -> Duration {
        self.max - self.min
    }

    /// Shortens the window so that a delay that starts at an age within `age` ends by `max_age`.
    #[must_use]
    pub fn truncate(self, age: Self, max_age: Duration) -> Self {
        Self {
            min: self.min.min(max_age.saturating_sub(age.max)),
            max: self.max.min(max_age.saturating_sub(age.min)),
        }
    }

    /// Returns `min` for a `draw` of 0, `max` for 1, and the linear interpolation between them.
    pub(super) fn interpolate(self, draw: f64) -> Duration {
        (self.min + time::multiply_saturating(self.max - self.min, draw)).min(self.max)
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&time::format(self.min))?;
        if self.min != self.max {
            write!(f, " to {}", time::format(self.max))?;
        }
        Ok(())
    }
}
