//! Maps time offsets to horizontal positions.

use std::time::Duration;

use hookproof_proto::time;
use maud::{Markup, html};

const TICK_INTERVALS_MS: [u64; 22] = [
    1,
    2,
    5,
    10,
    20,
    50,
    100,
    200,
    500,
    1000,
    2000,
    5000,
    15_000,
    30_000,
    60_000,
    300_000,
    900_000,
    3_600_000,
    21_600_000,
    86_400_000,
    604_800_000,
    2_592_000_000,
];
/// Round durations from 1ms to 30 days, about a factor of 10 apart.
const LOGARITHMIC_TICKS_MS: [u64; 11] =
    [1, 10, 100, 1000, 10_000, 60_000, 600_000, 3_600_000, 36_000_000, 432_000_000, 2_592_000_000];
/// A logarithmic axis extends beyond the longest duration by this factor.
const LOGARITHMIC_MARGIN: f64 = 2.0;
const MAX_TICK_COUNT: u32 = 6;
/// The label of a later tick would overflow the right edge.
const MAX_TICK_PERCENT: f64 = 94.0;
/// The axis extends beyond the last offset by this factor, so that the last bar stays visible.
const LENGTH_MARGIN: f64 = 1.03;

#[derive(Clone, Copy)]
pub struct TimeScale {
    length: Duration,
    /// The duration at the left edge, if the scale is logarithmic.
    logarithmic_origin: Option<Duration>,
}

impl TimeScale {
    /// Returns a scale that covers all of `offsets`.
    pub fn from_offsets(offsets: impl IntoIterator<Item = Duration>) -> Self {
        let max_offset = offsets.into_iter().max().unwrap_or_default();
        Self {
            length: max_offset.max(Duration::from_millis(1)).mul_f64(LENGTH_MARGIN),
            logarithmic_origin: None,
        }
    }

    /// Returns a logarithmic scale that starts at a round duration below `min`, and covers `max`.
    pub fn new_logarithmic(min: Duration, max: Duration) -> Self {
        let ticks = LOGARITHMIC_TICKS_MS.map(Duration::from_millis);
        let origin = ticks
            .into_iter()
            .rfind(|tick| tick.mul_f64(LOGARITHMIC_MARGIN) < min)
            .unwrap_or(ticks[0]);
        Self {
            length: max.max(origin).mul_f64(LOGARITHMIC_MARGIN),
            logarithmic_origin: Some(origin),
        }
    }

    /// Renders a bar with the CSS classes in `class`, between two offsets.
    pub fn render_bar(self, class: &str, start: Duration, end: Duration) -> Markup {
        let left = self.to_percent(start);
        let width = self.to_percent(end.max(start)) - left;
        html! { i class=(class) style=(format!("left:{left:.2}%;width:{width:.2}%")) {} }
    }

    pub fn render_ruler(self) -> Markup {
        html! {
            div .track .ruler {
                @for offset in self.list_ticks() {
                    span style=(format!("left:{:.2}%", self.to_percent(offset))) { (time::format(offset)) }
                }
            }
        }
    }

    fn list_ticks(self) -> Vec<Duration> {
        let is_visible = |offset: &Duration| self.to_percent(*offset) < MAX_TICK_PERCENT;
        if let Some(origin) = self.logarithmic_origin {
            let ticks = LOGARITHMIC_TICKS_MS.into_iter().map(Duration::from_millis);
            let ticks: Vec<_> =
                ticks.filter(|tick| *tick >= origin).take_while(is_visible).collect();
            let stride = ticks.len().div_ceil(MAX_TICK_COUNT as usize);
            return ticks.into_iter().step_by(stride).collect();
        }
        let interval = TICK_INTERVALS_MS
            .into_iter()
            .map(Duration::from_millis)
            .find(|interval| *interval * MAX_TICK_COUNT >= self.length)
            .unwrap_or(self.length / 4);
        (0..).map(|index| interval * index).take_while(is_visible).collect()
    }

    fn to_percent(self, offset: Duration) -> f64 {
        let fraction = match self.logarithmic_origin {
            Some(origin) => {
                offset.div_duration_f64(origin).log(self.length.div_duration_f64(origin))
            }
            None => offset.div_duration_f64(self.length),
        };
        100.0 * fraction.clamp(0.0, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logarithmic_scale_separates_waits_from_seconds_to_hours() {
        let waits = [5, 300, 1800, 7200, 18_000, 36_000].map(Duration::from_secs);
        let scale = TimeScale::new_logarithmic(waits[0], waits[5]);
        let positions = waits.map(|wait| scale.to_percent(wait));
        assert!(positions[0] > 10.0 && positions[5] < 100.0, "{positions:?}");
        assert!(positions.array_windows().all(|[left, right]| right - left > 5.0), "{positions:?}");
        let labels: Vec<_> = scale.list_ticks().into_iter().map(time::format).collect();
        assert_eq!(labels, ["1s", "10s", "1m", "10m", "1h", "10h"]);
    }

    #[test]
    fn every_scale_has_few_ticks_and_positions_within_its_track() {
        let durations =
            [0, 1, 2, 999, 60_000, 10_u64.pow(8), 10_u64.pow(11)].map(Duration::from_millis);
        for (index, min) in durations.into_iter().enumerate() {
            for max in durations[index..].iter().copied() {
                for scale in [TimeScale::new_logarithmic(min, max), TimeScale::from_offsets([max])]
                {
                    assert!((1..=6).contains(&scale.list_ticks().len()), "{min:?} {max:?}");
                    assert_eq!(scale.to_percent(Duration::ZERO), 0.0);
                    assert!(scale.to_percent(max) < 100.0, "{min:?} {max:?}");
                }
            }
        }
    }
}
