//! A list of statuses and status classes, such as `["2xx", 409]`.

use std::{fmt, ops::RangeInclusive};

use crate::config::file::{FromToml, Value};

#[derive(Clone, Default)]
pub struct StatusSet(Vec<StatusRange>);

/// One status, or one or more whole classes.
#[derive(Clone)]
struct StatusRange(RangeInclusive<u32>);

impl From<RangeInclusive<u32>> for StatusSet {
    fn from(range: RangeInclusive<u32>) -> Self {
        Self(vec![StatusRange(range)])
    }
}

impl FromToml for StatusSet {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        Vec::from_toml(value).map(Self)
    }
}

impl FromToml for StatusRange {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        if let Some(class @ 2..=5) = value.as_str().and_then(parse_status_class) {
            return Ok(Self(class * 100..=class * 100 + 99));
        }
        match u32::from_toml(value) {
            Ok(status @ 200..=599) => Ok(Self(status..=status)),
            _ => Err(r#"must be a status such as 403, or a class such as "2xx""#.into()),
        }
    }
}

/// Returns 4 for "4xx".
fn parse_status_class(text: &str) -> Option<u32> {
    text.trim().to_ascii_lowercase().strip_suffix("xx")?.parse().ok()
}

impl StatusSet {
    pub fn contains_status(&self, status: u32) -> bool {
        self.0.iter().any(|StatusRange(range)| range.contains(&status))
    }
}

impl fmt::Display for StatusSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_range = |StatusRange(range): &StatusRange| {
            if range.start() == range.end() {
                range.start().to_string()
            } else {
                let classes = range.start() / 100..=range.end() / 100;
                classes.map(|class| format!("{class}xx")).collect::<Vec<_>>().join(" or ")
            }
        };
        formatter.write_str(&self.0.iter().map(format_range).collect::<Vec<_>>().join(" or "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_set_contains_its_statuses_and_classes() {
        let statuses = StatusSet(vec![StatusRange(200..=299), StatusRange(409..=409)]);
        assert_eq!(statuses.to_string(), "2xx or 409");
        let membership = [299, 300, 409, 410].map(|status| statuses.contains_status(status));
        assert_eq!(membership, [true, false, true, false]);
    }
}
