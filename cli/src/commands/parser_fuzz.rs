//! Fuzzes the file and step parsers with mutated input. No parser may panic, and every error in a
//! file must have a line number. Set `PROPTEST_CASES=100000` for a long run.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};

use crate::{
    audit,
    config::{contract::Contract, file, step::parse_step},
    drill,
};

#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "\"", "[", "]", "{", "}", "{{", "}}", "=", ",", ".", ":", "\n", "\r", "#", "é", "\\u0000", "-1", "0",
    "nan", "1e999", "9223372036854775807", "true", "[]", "{}", "\"\"", "\"9999y\"", "429", "times", "delay",
];

/// Uncomments the optional keys of `template`, then inserts tokens or uses them as values.
fn mutate_template(template: &'static str) -> impl Strategy<Value = String> {
    let is_setting = |line: &&str| line.starts_with('[') || line.split(' ').nth(1) == Some("=");
    let lines = template.lines().map(|line| line.trim_start_matches(['#', ' '])).filter(is_setting);
    let lines: Vec<_> = lines.map(String::from).collect();
    vec((any::<Index>(), any::<Index>(), select(TOKENS), any::<bool>()), 1..4).prop_map(
        move |edits| {
            let mut lines = lines.clone();
            for (line_index, column, token, replaces_value) in edits {
                let line = line_index.get_mut(&mut lines);
                if replaces_value && let Some((key, _)) = line.split_once('=') {
                    *line = format!("{key}= {token}");
                } else {
                    line.insert_str(line.floor_char_boundary(column.index(line.len() + 1)), token);
                }
            }
            lines.join("\n")
        },
    )
}

fn is_ok_or_has_line_number<T>(result: anyhow::Result<T>) -> bool {
    result.err().is_none_or(|error| error.to_string().contains("line "))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn mutated_contract_parses_or_reports_a_line_number(text in mutate_template(audit::TEMPLATE)) {
        prop_assert!(is_ok_or_has_line_number(file::parse_text("file".as_ref(), &text, Contract::from_table)));
    }

    #[test]
    fn mutated_drill_parses_or_reports_a_line_number(text in mutate_template(drill::TEMPLATE)) {
        prop_assert!(is_ok_or_has_line_number(file::parse_text("file".as_ref(), &text, |table| drill::parse_drill(table, None))));
    }

    #[test]
    fn step_error_has_no_control_characters(tokens in vec(select(TOKENS), 0..6)) {
        prop_assert!(parse_step(&tokens.concat()).err().is_none_or(|message| !message.contains(char::is_control)));
    }
}
