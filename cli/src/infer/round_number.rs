//! Ranks durations by how likely a programmer is to have written them.

use std::time::Duration;

/// A duration in seconds, and its cost: 0 for 1s or 500ms, up to 4 for 137ms.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RoundNumber {
    pub seconds: f64,
    pub cost: f64,
}

/// Lists the whole milliseconds from `min` to `max` seconds that have at most three significant
/// digits, the roundest first.
pub fn list_round_numbers(min: f64, max: f64) -> Vec<RoundNumber> {
    let mut numbers = Vec::new();
    let mut millis = (min * 1000.0).ceil().max(0.0) as u64;
    // A wide range has enough rounder numbers, so there the third digit is only 0 or 5.
    let step_factor = if max > min * 1.25 && max > 0.1 { 5 } else { 1 };
    loop {
        let step = step_factor * 10_u64.pow(millis.max(100).ilog10() - 2);
        millis = millis.next_multiple_of(step);
        let seconds = millis as f64 / 1000.0;
        if seconds > max {
            break;
        }
        numbers.push(RoundNumber { seconds, cost: compute_cost(millis) });
        millis += 1;
    }
    // A long delay, such as 4111 s, needs more digits.
    if (1000.0..).contains(&min) && max - min < 1.0 && max.floor() >= min {
        let seconds = max.floor();
        numbers.push(RoundNumber { seconds, cost: compute_cost(seconds as u64 * 1000) });
    }
    numbers.sort_by(|left, right| left.cost.total_cmp(&right.cost));
    numbers
}

/// Returns the number from `min` to `max` that is best in roundness and in distance from
/// `estimate`, or `estimate` if the range has none.
pub fn choose_round_number(estimate: f64, min: f64, max: f64) -> RoundNumber {
    let compute_score =
        |number: &RoundNumber| number.cost + 3.0 * (number.seconds - estimate).abs() / (max - min);
    let numbers = list_round_numbers(min, max).into_iter();
    let best = numbers.min_by(|left, right| compute_score(left).total_cmp(&compute_score(right)));
    best.unwrap_or(RoundNumber { seconds: estimate.max(0.0), cost: 5.0 })
}

/// Rounds `seconds` to whole milliseconds. A negative value becomes zero.
pub fn to_duration(seconds: f64) -> Duration {
    Duration::from_millis((seconds * 1000.0).round() as u64)
}

/// Formats `seconds`, rounded to a whole number, as a duration such as "2h 5m".
pub fn format_seconds(seconds: f64) -> String {
    humantime::format_duration(to_duration(seconds.round())).to_string()
}

fn compute_cost(mut millis: u64) -> f64 {
    if let Some(unit) = [3_600_000, 60_000].into_iter().find(|unit| millis.is_multiple_of(*unit)) {
        millis /= unit;
    }
    while millis > 0 && millis.is_multiple_of(10) {
        millis /= 10;
    }
    match millis {
        0 | 1 | 2 | 5 => 0.0,
        3..10 => 0.7,
        15 | 25 => 1.0,
        10..100 if millis.is_multiple_of(5) => 1.8,
        10..100 => 2.5,
        _ if millis.is_multiple_of(25) => 2.5,
        _ => 4.0,
    }
}
