//! Compares two JSON documents, and lists their differences by JSON pointer.

use hookproof_proto::text::format_count;
use serde_json::{Number, Value};

use super::{
    differences::Differences,
    format::{format_json_value, format_pointer},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    /// An object may have keys that the expected one lacks.
    Subset,
}

pub fn compare_json(
    expected: &Value,
    actual: &Value,
    comparison: Comparison,
    differences: &mut Differences,
) {
    Comparer { comparison, differences }.compare_values("", Some(expected), Some(actual));
}

/// Counts the scalars and the empty containers in `value`.
pub fn count_leaves(value: &Value) -> usize {
    let count = match value {
        Value::Array(items) => items.iter().map(count_leaves).sum(),
        Value::Object(fields) => fields.values().map(count_leaves).sum(),
        _ => 1,
    };
    count.max(1)
}

struct Comparer<'a> {
    comparison: Comparison,
    differences: &'a mut Differences,
}

impl Comparer<'_> {
    /// `None` is a key or an index that one document lacks.
    fn compare_values(&mut self, pointer: &str, expected: Option<&Value>, actual: Option<&Value>) {
        match (expected, actual) {
            (Some(Value::Object(expected)), Some(Value::Object(actual))) => {
                let surplus_keys = actual.keys().filter(|key| !expected.contains_key(*key));
                let is_exact = self.comparison == Comparison::Equal;
                for key in expected.keys().chain(surplus_keys.take_while(|_| is_exact)) {
                    let child = format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"));
                    self.compare_values(&child, expected.get(key), actual.get(key));
                }
            }
            (Some(Value::Array(expected)), Some(Value::Array(actual))) => {
                if expected.len() != actual.len() {
                    self.differences.add_difference(1, || {
                        let count = format_count(expected.len(), "element");
                        format!(
                            "{}: expected {count}, got {}",
                            format_pointer(pointer),
                            actual.len()
                        )
                    });
                }
                for index in 0..expected.len().max(actual.len()) {
                    let child = format!("{pointer}/{index}");
                    self.compare_values(&child, expected.get(index), actual.get(index));
                }
            }
            (Some(Value::Number(expected)), Some(Value::Number(actual)))
                if are_numbers_equal(expected, actual) => {}
            _ if expected == actual => {}
            _ => self.differences.add_difference(expected.map_or(1, count_leaves), || {
                let [expected, actual] = [expected, actual].map(|value| {
                    value.map_or("nothing".into(), |value| format_json_value(pointer, value))
                });
                format!("{}: expected {expected}, got {actual}", format_pointer(pointer))
            }),
        }
    }
}

/// `1` equals `1.0`. Integers of up to 64 bits are compared exactly, because an id can exceed the precision of `f64`.
fn are_numbers_equal(left: &Number, right: &Number) -> bool {
    let is_float_equal = |integer: i128, number: &Number| {
        number.as_f64().is_some_and(|float| float.fract() == 0.0 && float as i128 == integer)
    };
    match (left.as_i128(), right.as_i128()) {
        (Some(left), Some(right)) => left == right,
        (Some(integer), None) => is_float_equal(integer, right),
        (None, Some(integer)) => is_float_equal(integer, left),
        (None, None) => left == right,
    }
}

#[cfg(test)]
mod tests {
    use super::{Comparison::*, *};

    fn list_differences(expected: &str, actual: &str, comparison: Comparison) -> Vec<String> {
        let [expected, actual] = [expected, actual].map(|text| text.parse().unwrap());
        let mut differences = Differences::default();
        compare_json(&expected, &actual, comparison, &mut differences);
        differences.lines
    }

    #[test]
    fn key_order_and_number_notation_do_not_matter() {
        let differences = list_differences(r#"{"a":1,"b":[100]}"#, r#"{"b":[1e2],"a":1.0}"#, Equal);
        assert_eq!(differences, [""; 0]);
    }

    #[test]
    fn integers_are_compared_beyond_the_precision_of_f64() {
        for actual in ["9007199254740992", "9007199254740992.0"] {
            assert_eq!(list_differences("9007199254740993", actual, Equal).len(), 1, "{actual}");
        }
    }

    #[test]
    fn each_difference_names_its_pointer_and_both_values() {
        let expected = r#"{"a/b":{"n":1},"list":[1],"gone":null}"#;
        let actual = r#"{"a/b":{"n":"1","extra":true},"list":[1,2]}"#;
        let mut lines = vec![
            r#"body /a~1b/n: expected 1, got "1""#,
            "body /a~1b/extra: expected nothing, got true",
            "body /list: expected 1 element, got 2",
            "body /list/1: expected nothing, got 2",
            "body /gone: expected null, got nothing",
        ];
        assert_eq!(list_differences(expected, actual, Equal), lines);
        lines.remove(1);
        assert_eq!(list_differences(expected, actual, Subset), lines);
    }

    #[test]
    fn credentials_are_masked_at_any_depth() {
        let actual = r#"{"token":"s3cret","data":{"api_keys":["s3cret"],"id":7}}"#;
        assert_eq!(
            list_differences(r#"{"token":"other"}"#, actual, Equal),
            [
                r#"body /token: expected "***", got "***""#,
                r#"body /data: expected nothing, got {"api_keys":["***"],"id":7}"#
            ]
        );
    }
}
