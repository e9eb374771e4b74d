//! Checks that flags and `[policy]` tables describe the same policies.

use clap::{Args, Command, FromArgMatches};
use hookproof_proto::{get_descriptor, preset::get_preset, to_json, v1};

use super::{file, policy::PolicyOptions};

/// Each field of `RetryPolicy`, as a flag and as the equivalent lines of a `[policy]` table.
const FIELD_EXAMPLES: &[(&str, &str, &str)] = &[
    ("max_attempts", "--max-attempts 4", "max_attempts = 4"),
    ("base_delay", "--base-delay 1.5s", "base_delay = '1500ms'"),
    ("multiplier", "--multiplier 2", "multiplier = 2"),
    ("max_delay", "--max-delay 1h", "max_delay = '1h'"),
    ("schedule", "--schedule 1s,2m", "schedule = ['1s', '2m']"),
    (
        "windows",
        "--windows 1.5s..2s,3s..1m",
        "windows = [['1.5s', '2s'], { min = '3s', max = '1m' }]",
    ),
    ("jitter", "--jitter full", "jitter = 'full'"),
    ("jitter_ratio", "--jitter-ratio 0.1", "jitter_ratio = 0.1"),
    ("cap_after_jitter", "--cap-after-jitter", "cap_after_jitter = true"),
    ("retry_on", "--retry-on 429,5xx", "retry_on = [429, '5xx']"),
    ("retry_after", "--retry-after ignore", "retry_after = 'ignore'"),
    ("max_retry_after", "--max-retry-after 1m", "max_retry_after = '1m'"),
    ("attempt_timeout", "--attempt-timeout 2s", "attempt_timeout = '2s'"),
    ("max_age", "--max-age 1d", "max_age = '1d'"),
    ("time_scale", "--time-scale 60", "time_scale = 60"),
    ("seed", "--seed 7", "seed = 7"),
    ("preset", "--preset svix", "preset = 'svix'"),
    ("unlimited_attempts", "--max-attempts unlimited", "max_attempts = 'Unlimited'"),
    ("exponent", "--exponent 4", "exponent = 4"),
    ("delay_offset", "--delay-offset 15s", "delay_offset = '15s'"),
    ("jitter_amount", "--jitter-amount 1s", "jitter_amount = '1s'"),
    ("retry_after_on", "--retry-after-on 429,503", "retry_after_on = [429, 503]"),
    ("max_age_mode", "--max-age-mode truncate", "max_age_mode = 'truncate'"),
    ("count_from_zero", "--count-from-zero", "count_from_zero = true"),
    ("jitter_amount_grows", "--jitter-amount-grows", "jitter_amount_grows = true"),
    ("retry_after_jitter", "--retry-after-jitter", "retry_after_jitter = true"),
    ("instant_retry_on_reset", "--instant-retry-on-reset", "instant_retry_on_reset = true"),
    ("follow_redirects", "--follow-redirects", "follow_redirects = true"),
];

/// The fields that are valid only together with another one.
const PREREQUISITES: &[(&str, &str)] = &[
    ("delay_offset", "exponent"),
    ("count_from_zero", "exponent"),
    ("jitter_amount_grows", "jitter_amount"),
    ("max_age_mode", "max_age"),
];

fn get_example(name: &str) -> (&'static str, &'static str) {
    let (_, flags, table) = FIELD_EXAMPLES
        .iter()
        .find(|(example_name, ..)| *example_name == name)
        .unwrap_or_else(|| panic!("FIELD_EXAMPLES has no entry for {name}"));
    (flags, table)
}

fn parse_flags(flags: &str) -> anyhow::Result<Option<v1::RetryPolicy>> {
    let command = PolicyOptions::augment_args(Command::new("test").no_binary_name(true));
    let matches = command.try_get_matches_from(flags.split_whitespace())?;
    Ok(PolicyOptions::from_arg_matches(&matches)?.to_policy()?)
}

fn parse_table(text: &str) -> anyhow::Result<v1::RetryPolicy> {
    file::parse_text("file".as_ref(), text, file::read_policy)
}

#[test]
fn flag_and_key_set_each_policy_field_to_the_same_value() {
    for field in get_descriptor::<v1::RetryPolicy>().fields() {
        let name = field.name();
        let (flags, table) = get_example(name);
        let json = to_json(&parse_flags(flags).unwrap().unwrap());
        assert_eq!(Vec::from_iter(json.as_object().unwrap().keys()), [name]);

        let prerequisite = PREREQUISITES.iter().find(|(dependent, _)| *dependent == name);
        let (other_flags, other_table) =
            prerequisite.map_or(("", ""), |(_, other)| get_example(other));
        let flag_policy = parse_flags(&format!("{flags} {other_flags}")).unwrap().unwrap();
        let table_policy = parse_table(&format!("{table}\n{other_table}")).unwrap();
        assert_eq!(table_policy, *flag_policy.expand_preset().unwrap(), "{name}");
    }
}

#[test]
fn numeric_jitter_sets_jitter_ratio() {
    let expected = v1::RetryPolicy { jitter_ratio: Some(0.3), ..Default::default() };
    assert_eq!(parse_table("jitter = 0.3").unwrap(), expected);
    assert_eq!(parse_flags("--jitter 0.3").unwrap(), Some(expected));
    for error in [
        parse_table("jitter = 0.3\njitter_ratio = 0.1").unwrap_err(),
        parse_flags("--jitter 0.3 --jitter-ratio 0.1").unwrap_err(),
    ] {
        assert!(error.to_string().contains("already sets jitter_ratio"), "{error}");
    }
}

#[test]
fn flags_replace_the_preset_schedule_as_a_file_does() {
    for (flags, table) in ["base_delay", "exponent", "windows"].map(get_example) {
        let flag_policy = parse_flags(&format!("--preset svix {flags}")).unwrap().unwrap();
        let expected = parse_table(&format!("preset = 'svix'\nschedule = []\n{table}")).unwrap();
        assert_eq!(*flag_policy.expand_preset().unwrap(), expected);
    }
}

#[test]
fn absent_flags_give_no_policy() {
    assert_eq!(parse_flags("").unwrap(), None);
}

#[test]
fn malformed_window_flag_is_rejected() {
    for (window, expected) in [("5s", "MIN..MAX"), ("5..6s", "not a duration"), ("5s..", "\"\"")] {
        let message = parse_flags(&format!("--windows {window}")).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn empty_schedule_removes_the_preset_schedule() {
    let expected = v1::RetryPolicy { schedule: Vec::new(), ..get_preset("svix").unwrap() };
    assert_eq!(parse_table("preset = 'svix'\nschedule = []").unwrap(), expected);
}

#[test]
fn unknown_preset_is_reported_together_with_other_errors() {
    let message = parse_table("seed = true\npreset = 'acme'").unwrap_err().to_string();
    assert!(message.contains("line 1: seed: must be a whole number"), "{message}");
    assert!(message.contains("line 2: preset: \"acme\" is not"), "{message}");
}
