//! Lists the statements of two requests for a report. It shows only values that are known to be
//! harmless, since any other can be a secret.

use std::{collections::HashSet, time::Instant};

use hookproof_proto::{masking::MASK, text::escape_controls};

use super::{
    monitor::{LogEntry, Outcome},
    object_ids::ObjectIds,
    statement::{Statement, replace_literals},
};
use crate::{
    drill::truncation::truncate_text,
    report::{StatementRow, StatementTrace},
};

const MAX_STATEMENT_CHARS: usize = 200;
const SUMMARY_WORD_COUNT: usize = 8;
const MAX_ENTRIES: usize = 40;
/// A longer number can be a one-time code or a card's number.
const MAX_HARMLESS_DIGITS: usize = 3;

pub struct ValueFilter<'a> {
    pub ids: &'a ObjectIds,
    /// The values in the file's events, with their ids replaced.
    pub payload_values: &'a HashSet<String>,
}

/// One of the two requests.
pub struct RequestColumn<'a> {
    pub label: &'a str,
    pub started_at: Instant,
}

impl ValueFilter<'_> {
    fn format_value(&self, text: &str) -> String {
        let text = self.ids.replace_ids(text);
        let is_number = text.parse::<f64>().is_ok();
        let is_harmless = self.payload_values.contains(&text)
            || matches!(&*text, "" | "<object>" | "<event>" | "t" | "f" | "true" | "false")
            || (is_number && text.len() <= MAX_HARMLESS_DIGITS);
        match is_harmless {
            false => MASK.into(),
            true if is_number => text,
            true => format!("'{text}'"),
        }
    }

    fn format_parameter(&self, value: Option<&[u8]>) -> String {
        // A driver may send an integer or a UUID in binary.
        let is_text =
            |bytes| str::from_utf8(bytes).is_ok_and(|text| !text.contains(char::is_control));
        let to_integer =
            |bytes: &[u8]| bytes.iter().fold(0_u128, |sum, byte| sum << 8 | u128::from(*byte));
        match value {
            None => "NULL".into(),
            Some(bytes) if is_text(bytes) => self.format_value(&String::from_utf8_lossy(bytes)),
            Some(bytes) if bytes.len() <= 8 => self.format_value(&to_integer(bytes).to_string()),
            Some(bytes) if bytes.len() == 16 => {
                self.format_value(&format!("{:032x}", to_integer(bytes)))
            }
            Some(_) => MASK.into(),
        }
    }

    fn format_statement(&self, statement: &Statement) -> String {
        if statement.is_call {
            // A path can have a token, and the key omits the parts that have a digit.
            let key = if statement.parameters[0].is_some() { "an" } else { "no" };
            return format!("outbound {}, with {key} idempotency key", statement.key);
        }
        let sql = replace_literals(&statement.text, |text| self.format_value(text));
        let mut text = truncate_text(
            &sql.split_whitespace().collect::<Vec<_>>().join(" "),
            MAX_STATEMENT_CHARS,
        );
        if !statement.parameters.is_empty() {
            let values =
                statement.parameters.iter().map(|value| self.format_parameter(value.as_deref()));
            text += &format!(
                " [{}]",
                truncate_text(&values.collect::<Vec<_>>().join(", "), MAX_STATEMENT_CHARS)
            );
        }
        escape_controls(&text)
    }

    fn format_entry(&self, entry: &LogEntry) -> String {
        let text = self.format_statement(&entry.statement);
        match &entry.outcome {
            Outcome::Fault(description) => format!("{description} {text}"),
            Outcome::Failed(code) => format!("{text} -> error {}", escape_controls(code)),
            // A tag has the count of rows last, if it has one.
            Outcome::Completed(tag) => {
                match tag.rsplit_once(' ').map(|(_, count)| count.parse::<u64>()) {
                    Some(Ok(1)) => format!("{text} -> 1 row"),
                    Some(Ok(count)) => format!("{text} -> {count} rows"),
                    _ if tag == "ROLLBACK" && !text.to_uppercase().starts_with(tag) => {
                        format!("{text} -> {tag}")
                    }
                    _ => text,
                }
            }
        }
    }
}

/// Formats the first words of a statement without its values, which belong to another object.
pub fn summarize_statement(statement: &Statement) -> String {
    if statement.is_call {
        return format!("outbound {}", escape_controls(&statement.key));
    }
    let sql = replace_literals(&statement.text, |_| "?".into());
    let mut words = sql.split_whitespace();
    let start = words.by_ref().take(SUMMARY_WORD_COUNT).collect::<Vec<_>>().join(" ");
    escape_controls(&truncate_text(&start, MAX_STATEMENT_CHARS))
        + if words.next().is_some() { " …" } else { "" }
}

/// `entries` are in order of completion. Those that started after the second request are its own,
/// unless they are on the connection of the first request's fault.
pub fn build_trace(
    entries: &[LogEntry],
    columns: &[RequestColumn<'_>],
    filter: &ValueFilter<'_>,
) -> StatementTrace {
    let fault_index = entries.iter().position(|entry| matches!(entry.outcome, Outcome::Fault(_)));
    let fault_connection_id = fault_index.map(|index| entries[index].connection_id);
    let first_index = fault_index.unwrap_or(0).saturating_sub(MAX_ENTRIES / 3);
    let build_row = |entry: &LogEntry| {
        let is_second = columns.get(1).is_some_and(|column| entry.started_at >= column.started_at)
            && Some(entry.connection_id) != fault_connection_id;
        StatementRow {
            request_index: is_second.into(),
            text: filter.format_entry(entry),
            is_fault: matches!(entry.outcome, Outcome::Fault(_)),
        }
    };
    StatementTrace {
        request_labels: columns.iter().map(|column| column.label.into()).collect(),
        rows: entries.iter().skip(first_index).take(MAX_ENTRIES).map(build_row).collect(),
        earlier_count: first_index,
        later_count: entries.len().saturating_sub(first_index + MAX_ENTRIES),
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::drill::file::generate_id;

    #[test]
    fn only_ids_small_numbers_and_values_of_the_events_are_shown() {
        let object_id = generate_id();
        let filter = ValueFilter {
            ids: &ObjectIds::new(&object_id, []),
            payload_values: &HashSet::from(["paid".into(), "4200".into()]),
        };
        let binary_amount = Bytes::copy_from_slice(&4200_u32.to_be_bytes());
        let parameters =
            vec![Some(object_id.into()), Some("hunter".into()), Some(binary_amount), None];
        let statement = Statement::new(
            "CALL f('paid', 'sk_live', 7, 654321, $1, $2, $3, $4)".into(),
            parameters,
        );
        assert_eq!(
            filter.format_statement(&statement),
            "CALL f('paid', ***, 7, ***, $1, $2, $3, $4) ['<object>', ***, 4200, NULL]"
        );
    }
}
