//! The fields of a retry policy, each defined once as both a flag and a key of `[policy]`.

use hookproof_proto::{
    Policy, ValidationError, limits::MAX_POLICY_ATTEMPTS, text::quote_text, time, v1,
};
use prost_types::Duration;

use super::{
    table::Table,
    value::{FromToml, Value},
};

/// Defines `PolicyOptions` and its conversions from one list of fields. `into_proto` is an
/// exhaustive struct literal, so a new field of `v1::RetryPolicy` does not compile until listed.
macro_rules! define_policy_options {
    ($($(#[$attribute:meta])* $field:ident: $field_type:ty,)*) => {
        #[derive(Debug, Clone, clap::Args)]
        #[command(next_help_heading = "Retry policy")]
        pub struct PolicyOptions {
            $($(#[$attribute])* $field: $field_type,)*
        }

        impl PolicyOptions {
            fn from_table(table: &mut Table<'_>) -> Self {
                Self { $($field: read_field(table, stringify!($field)),)* }
            }

            fn into_proto(mut self) -> Result<v1::RetryPolicy, ValidationError> {
                if let Some(JitterOption::Ratio(ratio)) = self.jitter
                    && self.jitter_ratio.replace(ratio).is_some()
                {
                    let problem = format!("{ratio} already sets jitter_ratio; keep one of them");
                    return Err(ValidationError::new("jitter", problem));
                }
                Ok(v1::RetryPolicy {
                    unlimited_attempts: matches!(self.max_attempts, Some(AttemptLimit::Unlimited)),
                    $($field: self.$field.into_proto_field(),)*
                })
            }
        }
    };
}

// A field's name is its key in `[policy]` and, with `-` for `_`, its flag. Its doc comment is the
// flag's help. `value_parser` parses the flag, and the type's `FromToml` parses the key.
define_policy_options! {
    /// Start from a provider's documented policy, such as svix; other flags override its fields
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    /// Attempts in all, the first included, or unlimited [default: 10]
    #[arg(long, value_name = "COUNT", value_parser = parse_attempt_limit)]
    max_attempts: Option<AttemptLimit>,
    /// The first wait [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    base_delay: Option<Duration>,
    /// Each wait is this many times the one before [default: 3]
    #[arg(long, value_name = "NUMBER")]
    multiplier: Option<f64>,
    /// In place of --multiplier: wait n is --base-delay times n to this power
    #[arg(long, value_name = "NUMBER")]
    exponent: Option<f64>,
    /// With --exponent, add this to every wait
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    delay_offset: Option<Duration>,
    /// With --exponent, raise n - 1 to the power, in place of n
    #[arg(long)]
    count_from_zero: bool,
    /// The longest wait [default: 10h, or no limit with --exponent]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_delay: Option<Duration>,
    /// The waits spelled out, such as 5s,5m,30m
    #[arg(long, value_name = "WAITS", value_delimiter = ',', value_parser = parse_duration)]
    schedule: Vec<Duration>,
    /// The waits as ranges, such as 15s..24s,16s..34s
    #[arg(long, value_name = "RANGES", value_delimiter = ',', value_parser = parse_window)]
    windows: Vec<v1::Window>,
    /// none, ratio, full, equal, up, added or decorrelated; a number sets --jitter-ratio
    #[arg(long, value_name = "KIND", value_parser = parse_jitter)]
    jitter: Option<JitterOption>,
    /// Spread each wait by this much either way, or only upward with --jitter up; 20% is 0.2
    #[arg(long, value_name = "NUMBER")]
    jitter_ratio: Option<f64>,
    /// Add up to this much to each wait
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    jitter_amount: Option<Duration>,
    /// Multiply --jitter-amount by the number of the failed attempt
    #[arg(long)]
    jitter_amount_grows: bool,
    /// Let no wait pass --max-delay, even with jitter
    #[arg(long)]
    cap_after_jitter: bool,
    /// What to retry [default: 408,429,5xx,timeout,connection]
    #[arg(long, value_name = "FAILURES", value_delimiter = ',')]
    retry_on: Vec<RetryCondition>,
    /// Repeat an attempt once, immediately and uncounted, after a lost connection
    #[arg(long)]
    instant_retry_on_reset: bool,
    /// The sender under test follows redirects; Hookproof's sender refuses this
    #[arg(long)]
    follow_redirects: bool,
    /// What Retry-After does: at_least, replace or ignore [default: at_least]
    #[arg(long, value_name = "MODE", value_parser = parse_retry_after)]
    retry_after: Option<v1::RetryAfter>,
    /// Cut a longer Retry-After to this [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_retry_after: Option<Duration>,
    /// Apply Retry-After on these statuses only, such as 429,503
    #[arg(long, value_name = "STATUSES", value_delimiter = ',')]
    retry_after_on: Vec<u32>,
    /// Apply jitter to Retry-After too
    #[arg(long)]
    retry_after_jitter: bool,
    /// Give up on one attempt after this long [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    attempt_timeout: Option<Duration>,
    /// Plan no retry later than this after the first attempt
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_age: Option<Duration>,
    /// How --max-age ends a run: planned, elapsed or truncate [default: planned]
    #[arg(long, value_name = "MODE", value_parser = parse_max_age_mode)]
    max_age_mode: Option<v1::MaxAgeMode>,
    /// Divide every wait by this, to run a long schedule quickly
    #[arg(long, value_name = "NUMBER")]
    time_scale: Option<f64>,
    /// Make jitter repeatable
    #[arg(long, value_name = "NUMBER")]
    seed: Option<u64>,
}

impl PolicyOptions {
    /// Returns `None` if no flag was given. The daemon that receives the policy expands its
    /// preset and validates it.
    pub fn to_policy(&self) -> Result<Option<v1::RetryPolicy>, ValidationError> {
        let policy = self.clone().into_proto()?;
        Ok((policy != v1::RetryPolicy::default()).then_some(policy))
    }
}

/// Reads a `[policy]` table. The result has its preset expanded and no defaults filled in, and
/// `Policy::new` accepts it.
pub fn read_policy(table: &mut Table<'_>) -> Option<v1::RetryPolicy> {
    let declared_policy = PolicyOptions::from_table(table).into_proto();
    let declared_policy = declared_policy
        .inspect_err(|error| table.report_error(&error.field, &error.problem))
        .ok()?;
    // The API reads an empty `retry_on` as its default list, the opposite of what `[]` means here.
    if table.peek_value("retry_on").and_then(Value::as_array).is_some_and(|array| array.is_empty())
    {
        table.report_error(
            "retry_on",
            "is empty; for a sender that never retries, set max_attempts = 1",
        );
    }
    if table
        .peek_value("retry_after_on")
        .and_then(Value::as_array)
        .is_some_and(|array| array.is_empty())
    {
        let problem = r#"is empty; for a sender that never applies it, set retry_after = "ignore""#;
        table.report_error("retry_after_on", problem);
    }
    let mut policy = match declared_policy.expand_preset() {
        Ok(policy) => policy.into_owned(),
        Err(error) => {
            table.report_error(&error.field, error.problem);
            return None;
        }
    };
    // Unlike the API, a file can tell an empty list from an absent one: `schedule = []` removes
    // the preset's schedule.
    if table.has_key("schedule") {
        policy.schedule = declared_policy.schedule;
    }
    let max_attempts = table.check_validation(Policy::new(&policy))?.max_attempts;
    if !policy.unlimited_attempts && max_attempts as usize > MAX_POLICY_ATTEMPTS {
        table.report_error("max_attempts", format!("is over the limit of {MAX_POLICY_ATTEMPTS}"));
    }
    Some(policy)
}

fn read_field<T: FromToml + Default>(table: &mut Table<'_>, key: &'static str) -> T {
    table.get_value(key).unwrap_or_default()
}

/// Converts a field of `PolicyOptions` to the type of the same field in `v1::RetryPolicy`.
trait IntoProtoField<T> {
    fn into_proto_field(self) -> T;
}

impl<T> IntoProtoField<T> for T {
    fn into_proto_field(self) -> T {
        self
    }
}

/// Protobuf stores an enum as its number, with 0 for unspecified.
impl<Enum: Into<i32>> IntoProtoField<i32> for Option<Enum> {
    fn into_proto_field(self) -> i32 {
        self.map_or(0, Into::into)
    }
}

impl IntoProtoField<Vec<String>> for Vec<RetryCondition> {
    fn into_proto_field(self) -> Vec<String> {
        self.into_iter().map(|condition| condition.0).collect()
    }
}

/// One item of `retry_on`. In a file, a status may be a number or a string.
#[derive(Debug, Clone)]
struct RetryCondition(String);

impl From<String> for RetryCondition {
    fn from(condition: String) -> Self {
        Self(condition)
    }
}

impl FromToml for RetryCondition {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        match value {
            Value::Integer(_) | Value::Float(_) => Ok(Self(i64::from_toml(value)?.to_string())),
            _ => String::from_toml(value).map(Self),
        }
    }
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    time::parse(text).map(time::to_proto)
}

/// The value of `max_attempts`, which the API splits into two fields.
#[derive(Debug, Clone, Copy)]
enum AttemptLimit {
    Count(u32),
    Unlimited,
}

fn parse_attempt_limit(text: &str) -> Result<AttemptLimit, String> {
    if text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(AttemptLimit::Unlimited);
    }
    (text.trim().parse().map(AttemptLimit::Count))
        .map_err(|_| format!("{} is not a whole number or unlimited", quote_text(text)))
}

impl FromToml for AttemptLimit {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        value.as_str().map_or_else(|| u32::from_toml(value).map(Self::Count), parse_attempt_limit)
    }
}

impl IntoProtoField<Option<u32>> for Option<AttemptLimit> {
    fn into_proto_field(self) -> Option<u32> {
        match self? {
            AttemptLimit::Count(count) => Some(count),
            AttemptLimit::Unlimited => None,
        }
    }
}

/// The value of `jitter`. A number stands for `jitter_ratio`.
#[derive(Debug, Clone, Copy)]
enum JitterOption {
    Kind(v1::Jitter),
    Ratio(f64),
}

impl From<JitterOption> for i32 {
    fn from(jitter: JitterOption) -> Self {
        match jitter {
            JitterOption::Kind(kind) => kind.into(),
            JitterOption::Ratio(_) => v1::Jitter::Unspecified.into(),
        }
    }
}

fn parse_jitter(text: &str) -> Result<JitterOption, String> {
    let ratio = text.trim().parse().ok().map(JitterOption::Ratio);
    v1::Jitter::from_keyword(text).map(JitterOption::Kind).or(ratio).ok_or_else(|| {
        let text = quote_text(text);
        format!("{text} is not none, ratio, full, equal, up, added, decorrelated or a number such as 0.2")
    })
}

impl FromToml for JitterOption {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        match value {
            Value::Integer(_) | Value::Float(_) => f64::from_toml(value).map(Self::Ratio),
            _ => parse_jitter(&String::from_toml(value)?),
        }
    }
}

fn parse_max_age_mode(keyword: &str) -> Result<v1::MaxAgeMode, String> {
    v1::MaxAgeMode::from_keyword(keyword)
        .ok_or_else(|| format!("{} is not planned, elapsed or truncate", quote_text(keyword)))
}

impl FromToml for v1::MaxAgeMode {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        parse_max_age_mode(&String::from_toml(value)?)
    }
}

fn parse_retry_after(keyword: &str) -> Result<v1::RetryAfter, String> {
    v1::RetryAfter::from_keyword(keyword)
        .ok_or_else(|| format!("{} is not at_least, replace or ignore", quote_text(keyword)))
}

impl FromToml for v1::RetryAfter {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        parse_retry_after(&String::from_toml(value)?)
    }
}

fn parse_window(text: &str) -> Result<v1::Window, String> {
    let Some((min, max)) = text.split_once("..") else {
        return Err(format!("{} is not a range; write MIN..MAX, as in 15s..24s", quote_text(text)));
    };
    Ok(v1::Window { min: Some(parse_duration(min)?), max: Some(parse_duration(max)?) })
}

/// Accepts `["15s", "24s"]` and `{ min = "15s", max = "24s" }`.
impl FromToml for v1::Window {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        let bounds: Vec<Duration> = if value.is_table() {
            let bounds = ["min", "max"].into_iter().filter_map(|key| value.get(key));
            bounds.map(|bound| Duration::from_toml(bound.get_ref())).collect::<Result<_, _>>()?
        } else {
            Vec::from_toml(value)?
        };
        let [min, max] = bounds[..] else {
            let example = r#"[["15s", "24s"], ["16s", "34s"]]"#;
            return Err(format!("must be a pair of durations, as in {example}"));
        };
        Ok(Self { min: Some(min), max: Some(max) })
    }
}
