//! Edits the text of the input file, so that its comments and formatting reach the output.

use std::{ops::Range, path::Path};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::config::{contract::Contract, file};

pub struct Document<'a> {
    path: &'a Path,
    text: String,
}

impl<'a> Document<'a> {
    /// Returns the document without its `[policy]`, and its contract with the default policy.
    pub fn parse(path: &'a Path, text: &str) -> anyhow::Result<(Self, Contract)> {
        let mut text = file::normalize_text(text) + "\n";
        // Errors must keep the file's line numbers, so this copy has blank lines for the policy.
        let mut blanked_text = text.clone();
        for range in find_policy_lines(&text).into_iter().rev() {
            blanked_text
                .replace_range(range.clone(), &"\n".repeat(text[range.clone()].lines().count()));
            text.replace_range(range, "");
        }
        let contract = file::parse_text(path, &(blanked_text + "[policy]"), Contract::from_table)?;
        Ok((Self { path, text }, contract))
    }

    /// Sets `key` in the top-level table `table_name`. `value` is TOML text.
    pub fn set_value(&mut self, table_name: &str, key: &str, value: &str) {
        let (range, replacement) = self.plan_edit(table_name, key, value);
        self.text.replace_range(range, &replacement);
    }

    fn plan_edit(&self, table_name: &str, key: &str, value: &str) -> (Range<usize>, String) {
        let text = &self.text;
        let root = DeTable::parse(text).expect("`parse` has validated the text");
        let Some(table) = find_value(root.get_ref(), table_name) else {
            let end = text.trim_end().len();
            return (end..text.len(), format!("\n\n[{table_name}]\n{key} = {value}\n"));
        };
        let entries = table.get_ref().as_table().expect("`parse` has validated the type");
        if let Some(old_value) = find_value(entries, key) {
            return (old_value.span(), value.into());
        }
        let start = table.span().start;
        if text[start..].starts_with('{') {
            let separator = if entries.is_empty() { " " } else { "," };
            return (start + 1..start + 1, format!(" {key} = {value}{separator}"));
        }
        let (offset, prefix) = match entries.iter().find(|(_, value)| !value.get_ref().is_table()) {
            // The prefix is the indentation, and the table's name if the file uses dotted keys.
            Some((sibling_key, _)) => {
                let line_start = expand_to_lines(text, sibling_key.span()).start;
                (line_start, &text[line_start..sibling_key.span().start])
            }
            None => (expand_to_lines(text, table.span()).end, ""),
        };
        (offset..offset, format!("{prefix}{key} = {value}\n"))
    }

    /// Appends `policy_table`, and fails unless `audit` can read the result.
    pub fn into_contract_text(self, policy_table: &str) -> anyhow::Result<String> {
        let text = format!("{}\n\n{policy_table}", self.text.trim());
        file::parse_text(self.path, &text, Contract::from_table)
            .map_err(|error| error.context("the inferred contract is invalid"))?;
        Ok(text)
    }
}

fn find_value<'a>(table: &'a DeTable<'a>, name: &str) -> Option<&'a Spanned<DeValue<'a>>> {
    table.iter().find_map(|(key, value)| key.get_ref().eq_ignore_ascii_case(name).then_some(value))
}

/// Returns ascending, disjoint ranges of whole lines. A text that is not TOML has none.
fn find_policy_lines(text: &str) -> Vec<Range<usize>> {
    let Ok(root) = DeTable::parse(text) else { return Vec::new() };
    let Some(policy) = find_value(root.get_ref(), "policy") else { return Vec::new() };
    let entries = policy.get_ref().as_table().into_iter().flatten();
    let mut ranges: Vec<_> = entries
        .map(|(key, value)| expand_to_lines(text, key.span().start..value.span().end))
        .collect();
    ranges.sort_by_key(|range| range.start);
    let mut table_lines = expand_to_lines(text, policy.span());
    if text[table_lines.start..].trim_start().starts_with('[') {
        table_lines.end = ranges.last().map_or(0, |range| range.end).max(table_lines.end);
        // Comments that directly follow the last key describe the policy too.
        let following_lines = text[table_lines.end..].split_inclusive('\n');
        let comments = following_lines.take_while(|line| line.trim_start().starts_with('#'));
        table_lines.end += comments.map(str::len).sum::<usize>();
    } else if !text[policy.span().start..].starts_with('{') && !ranges.is_empty() {
        return ranges;
    }
    vec![table_lines]
}

fn expand_to_lines(text: &str, span: Range<usize>) -> Range<usize> {
    let start = text[..span.start].rfind('\n').map_or(0, |index| index + 1);
    start..text[span.end..].find('\n').map_or(text.len(), |index| span.end + index + 1)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn rewrite_text(text: &str) -> String {
        let (mut document, _) = Document::parse(Path::new("sender.toml"), text).unwrap();
        document.set_value("sender", "event_id", "{ body_hash = true }");
        document.set_value("timing", "late", "\"2s\"");
        document.into_contract_text("[policy]\nmax_attempts = 3\n").unwrap()
    }

    #[test]
    fn every_table_syntax_keeps_its_values_and_loses_its_policy() {
        for text in [
            "[sender]\ntrigger = 'a'",
            "\u{feff}[Policy]\r\nbogus = [\r\n1]\r\n[SENDER]\r\ntrigger = 'a'\r\n[Timing]\r\n",
            "policy = { max_attempts = 9 }\nsender = { trigger = 'a' }\ntiming = {}",
            "policy.seed = 1\nsender.trigger = 'a'\npolicy.preset = 'svix'\ntiming.late = '1s'",
            "[sender.match]\n'/a' = 1\n[sender]\ntrigger = 'a'\n[timing]\nearly = '1ms'\n[policy]",
        ] {
            let output = rewrite_text(text);
            let contract = file::parse_text(Path::new("a"), &output, Contract::from_table).unwrap();
            assert_eq!(contract.policy.max_attempts, 3, "{output}");
            assert_eq!(contract.timing.late, Duration::from_secs(2), "{output}");
            let sender = contract.sender.unwrap();
            assert_eq!(sender.trigger.line, "a");
            assert!(sender.event_id.is_some(), "{output}");
        }
    }

    #[test]
    fn comments_and_strings_outside_the_policy_are_verbatim() {
        let trigger = "trigger = '''\n[policy]\n'''  # sends\n";
        let output = rewrite_text(&format!(
            "[policy]\n# old\nseed = 1\n# old\n\n# new\n[sender]\n{trigger}"
        ));
        assert!(output.starts_with("# new\n[sender]\n") && output.contains(trigger), "{output}");
        assert!(!output.contains("old"), "{output}");
    }

    #[test]
    fn error_has_the_line_number_of_the_input() {
        let text = "[policy]\nseed = 1\n[sender]\ntrigger = 'a'\nlisten = 1";
        let error = Document::parse(Path::new("a.toml"), text).err().unwrap();
        assert!(error.to_string().contains("line 5"), "{error}");
    }
}
