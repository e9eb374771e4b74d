//! Builds the text of the `[policy]` table.

use std::{fmt::Display, time::Duration};

use hookproof_proto::{
    Policy,
    policy::{DelayStrategy, Jitter},
};

use super::wait_fit::NO_CAP;

#[derive(Default)]
pub struct PolicyTable {
    lines: Vec<String>,
    /// What the keys do not promise. They are written as comments, and to standard error.
    pub remarks: Vec<String>,
}

/// Formats `duration` as a TOML string that parses to the same whole milliseconds.
pub fn quote_duration(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ 0..1000 => format!("\"{millis}ms\""),
        millis if millis.is_multiple_of(3_600_000) => format!("\"{}h\"", millis / 3_600_000),
        millis if millis.is_multiple_of(60_000) => format!("\"{}m\"", millis / 60_000),
        millis => format!("\"{}s\"", millis as f64 / 1000.0),
    }
}

pub fn format_array(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    format!("[{}]", items.join(", "))
}

impl PolicyTable {
    /// `value` is TOML text.
    pub fn add_key(&mut self, key: &str, value: impl Display) {
        self.lines.push(format!("{key} = {value}"));
    }

    pub fn add_keyword(&mut self, key: &str, keyword: &str) {
        self.add_key(key, format_args!("\"{keyword}\""));
    }

    pub fn add_duration(&mut self, key: &str, duration: Duration) {
        self.add_key(key, quote_duration(duration));
    }

    /// Adds `key` only if `is_set`.
    pub fn add_flag(&mut self, key: &str, is_set: bool) {
        if is_set {
            self.add_key(key, true);
        }
    }

    pub fn add_comment(&mut self, text: impl Display) {
        self.lines.push(format!("# {text}"));
    }

    pub fn add_remark(&mut self, text: impl Display) {
        self.remarks.push(text.to_string());
    }

    /// Adds the keys that define the waits of `policy`.
    pub fn add_waits(&mut self, policy: &Policy) {
        match &policy.delays {
            DelayStrategy::Backoff { base, multiplier, cap, .. }
            | DelayStrategy::Decorrelated { base, multiplier, cap } => {
                self.add_duration("base_delay", *base);
                self.add_key("multiplier", multiplier);
                if *cap != NO_CAP {
                    self.add_duration("max_delay", *cap);
                }
                let is_after_jitter =
                    matches!(policy.delays, DelayStrategy::Backoff { cap_after_jitter: true, .. });
                self.add_flag("cap_after_jitter", is_after_jitter);
            }
            DelayStrategy::Polynomial(polynomial) => {
                self.add_duration("base_delay", polynomial.base);
                self.add_key("exponent", polynomial.exponent);
                self.add_flag("count_from_zero", polynomial.count_from_zero);
                if !polynomial.offset.is_zero() {
                    self.add_duration("delay_offset", polynomial.offset);
                }
                if let Some(cap) = polynomial.cap {
                    self.add_duration("max_delay", cap);
                }
                self.add_flag("cap_after_jitter", polynomial.cap_after_jitter);
            }
            DelayStrategy::Schedule(delays) => {
                self.add_key("schedule", format_array(delays.iter().copied().map(quote_duration)));
            }
            DelayStrategy::Windows(windows) => {
                let pairs = windows
                    .iter()
                    .map(|window| format_array([window.min, window.max].map(quote_duration)));
                self.add_key("windows", format_array(pairs));
            }
        }
        match policy.jitter {
            Jitter::None => {}
            Jitter::Full => self.add_keyword("jitter", "full"),
            Jitter::Equal => self.add_keyword("jitter", "equal"),
            Jitter::Decorrelated => self.add_keyword("jitter", "decorrelated"),
            Jitter::Ratio(ratio) => self.add_key("jitter_ratio", ratio),
            Jitter::Up(ratio) => {
                self.add_keyword("jitter", "up");
                self.add_key("jitter_ratio", ratio);
            }
            Jitter::Added { amount, grows } => {
                self.add_keyword("jitter", "added");
                self.add_duration("jitter_amount", amount);
                self.add_flag("jitter_amount_grows", grows);
            }
        }
    }

    pub fn format_text(&self) -> String {
        let remarks = self.remarks.iter().map(|remark| format!("# {remark}"));
        let lines: Vec<_> = self.lines.iter().cloned().chain(remarks).collect();
        format!("[policy]\n{}", lines.join("\n"))
    }
}
