//! Converts TOML values to Rust types.

use std::{collections::BTreeMap, time::Duration};

use hookproof_proto::{text::quote_text, time};
pub use toml::de::DeValue as Value;

/// A type mismatch names the value's type and not the value itself, which may be a secret.
pub trait FromToml: Sized {
    fn from_toml(value: &Value<'_>) -> Result<Self, String>;
}

pub(super) fn format_type_mismatch(expected: &str, value: &Value<'_>) -> String {
    let actual = match value {
        Value::String(_) => "text",
        Value::Integer(_) | Value::Float(_) => "a number",
        Value::Boolean(_) => "true or false",
        Value::Datetime(_) => "a date",
        Value::Array(_) => "a list",
        Value::Table(_) => "a table",
    };
    format!("must be {expected}, not {actual}")
}

impl FromToml for String {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        value.as_str().map(Into::into).ok_or_else(|| format_type_mismatch("text in quotes", value))
    }
}

impl FromToml for bool {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        value.as_bool().ok_or_else(|| format_type_mismatch("true or false", value))
    }
}

macro_rules! impl_for_integers {
    ($($integer:ty),*) => {$(
        impl FromToml for $integer {
            fn from_toml(value: &Value<'_>) -> Result<Self, String> {
                let (digits, radix) = match value {
                    Value::Integer(number) => (number.as_str(), number.radix()),
                    Value::Float(number) => (number.as_str().trim_end_matches(".0"), 10),
                    Value::String(text) => (text.trim(), 10),
                    _ => return Err(format_type_mismatch("a whole number", value)),
                };
                Self::from_str_radix(digits, radix).map_err(|_| {
                    let digits = quote_text(digits);
                    format!("{digits} is not a whole number from {} to {}", Self::MIN, Self::MAX)
                })
            }
        }
    )*};
}

impl_for_integers!(u16, u32, u64, i64);

impl FromToml for f64 {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        let text = match value {
            Value::Integer(_) => return i64::from_toml(value).map(|number| number as f64),
            Value::Float(number) => number.as_str(),
            Value::String(text) => text.trim(),
            _ => return Err(format_type_mismatch("a number", value)),
        };
        text.parse().map_err(|_| format!("{} is not a number such as 2 or 0.2", quote_text(text)))
    }
}

impl FromToml for Duration {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        let expected = r#"a duration with its unit, such as "100ms" or "1.5s""#;
        time::parse(value.as_str().ok_or_else(|| format_type_mismatch(expected, value))?)
    }
}

impl FromToml for prost_types::Duration {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        Duration::from_toml(value).map(time::to_proto)
    }
}

impl<T: FromToml> FromToml for Option<T> {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        T::from_toml(value).map(Some)
    }
}

/// A single value is read as a list of one.
impl<T: FromToml> FromToml for Vec<T> {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        let Some(list) = value.as_array() else { return Ok(vec![T::from_toml(value)?]) };
        let convert_item = |(index, item): (usize, &toml::Spanned<Value<'_>>)| {
            T::from_toml(item.get_ref()).map_err(|message| format!("item {}: {message}", index + 1))
        };
        list.iter().enumerate().map(convert_item).collect()
    }
}

/// A table with user-defined keys, which are not normalised.
impl<T: FromToml> FromToml for BTreeMap<String, T> {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        let table = value.as_table().ok_or_else(|| format_type_mismatch("a table", value))?;
        let entries = table.iter().map(|(key, value)| match T::from_toml(value.get_ref()) {
            Ok(value) => Ok((key.get_ref().to_string(), value)),
            Err(message) => Err(format!("{}: {message}", quote_text(key.get_ref()))),
        });
        entries.collect()
    }
}

impl FromToml for serde_json::Value {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        Ok(match value {
            Value::String(text) => text.as_ref().into(),
            Value::Integer(_) => i64::from_toml(value)?.into(),
            Value::Float(_) => f64::from_toml(value)?.into(),
            Value::Boolean(boolean) => (*boolean).into(),
            Value::Datetime(date) => date.to_string().into(),
            Value::Array(_) => Vec::<Self>::from_toml(value)?.into(),
            Value::Table(_) => BTreeMap::<String, Self>::from_toml(value)?.into_iter().collect(),
        })
    }
}
