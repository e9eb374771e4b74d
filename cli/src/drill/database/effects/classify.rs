//! Decides which tables and columns are effects, from objects that received the same events.

use std::collections::BTreeSet;

use serde_json::Value;

use super::normalize::Cells;

/// Words in the name of a table that records deliveries or work, and is not itself the work.
const LOG_WORDS: [&str; 6] = ["log", "audit", "history", "attempt", "trace", "activit"];
/// These also occur in effects, such as `payout_requests`, so they count only if a duplicate adds a row.
const WEAK_LOG_WORDS: [&str; 3] = ["request", "deliver", "trigger"];
/// The same for a table of claims or queued events, if it also has one row for each event id.
const CLAIM_WORDS: [&str; 10] = [
    "event",
    "webhook",
    "inbox",
    "processed",
    "dedup",
    "claim",
    "idempoten",
    "seen",
    "job",
    "queue",
];
/// Words in the name of a column that a retry, a duplicate or a crash may change.
const BOOKKEEPING_WORDS: [&str; 16] = [
    "attempt",
    "retr",
    "tries",
    "error",
    "lock",
    "lease",
    "worker",
    "pid",
    "host",
    "duration",
    "latency",
    "elapsed",
    "updated",
    "modified",
    "seen",
    "duplicate",
];

/// The rows of one table after each event.
pub type History = Vec<Vec<Cells>>;

pub struct TableSample<'a> {
    pub name: &'a str,
    /// `database.tables` names it.
    pub is_listed: bool,
    pub is_unique_per_event: bool,
    /// The amounts in the events. A column that has one is an effect, whatever its name.
    pub amounts: &'a [f64],
    /// One for each object that received every event once.
    pub histories: Vec<History>,
    /// That of an object that received every event twice.
    pub duplicated_history: History,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Effect,
    Claim,
    /// Its name says that it is a log. Like an effect, it does not grow on a duplicate.
    DeduplicatedLog,
    /// It grows on a duplicate that the receiver skips, and its name says that it is a log.
    Log,
    /// It changes on a duplicate, and is either a log or a repeated effect.
    Ambiguous,
    /// Equal events gave it different numbers of rows.
    Unstable,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Classification {
    pub role: Role,
    /// The keys of the cells that are compared.
    pub keys: BTreeSet<String>,
    /// The keys that are not compared because they are as doubtful as an `Ambiguous` table.
    pub ambiguous_keys: BTreeSet<String>,
    /// The keys with a number that only their name excludes from the comparison.
    pub bookkeeping_keys: BTreeSet<String>,
}

/// `skips_duplicates` says that a duplicate omitted some write of the first delivery.
/// `has_other_effects` says that the events caused outbound calls.
pub fn classify_tables(
    samples: &[TableSample<'_>],
    skips_duplicates: bool,
    has_other_effects: bool,
) -> Vec<Classification> {
    let mut classes: Vec<_> =
        samples.iter().map(|sample| classify_table(sample, skips_duplicates)).collect();
    // If nothing else is left, what looked like bookkeeping is the receiver's purpose.
    for fallback_roles in
        [&[Role::DeduplicatedLog, Role::Ambiguous][..], &[Role::Claim], &[Role::Log]]
    {
        if has_other_effects || classes.iter().any(|class| class.role == Role::Effect) {
            break;
        }
        for class in classes.iter_mut().filter(|class| fallback_roles.contains(&class.role)) {
            class.role = Role::Effect;
        }
    }
    classes
}

fn classify_table(sample: &TableSample<'_>, skips_duplicates: bool) -> Classification {
    let first = &sample.histories[0];
    let count_rows = |history: &History| history.iter().map(Vec::len).collect::<Vec<_>>();
    let has_same_values =
        |history: &History, key: &str| list_values(history, key) == list_values(first, key);
    let mut keys: BTreeSet<_> = first.iter().flatten().flat_map(Cells::keys).cloned().collect();
    keys.retain(|key| sample.histories.iter().all(|history| has_same_values(history, key)));
    let is_bookkeeping = |key: &String| {
        let is_match = |word: &str| BOOKKEEPING_WORDS.iter().any(|stem| word.starts_with(stem));
        to_snake_case(key).split(['_', '.']).any(is_match) && !sample.has_amount(key)
    };
    let has_number =
        |key: &String| first.iter().flatten().any(|row| row.get(key).is_some_and(Value::is_number));
    let bookkeeping_keys = keys.extract_if(.., is_bookkeeping).filter(has_number).collect();

    let has_grown = count_rows(&sample.duplicated_history) != count_rows(first);
    let has_log_name =
        has_word(sample.name, &LOG_WORDS) || (has_grown && has_word(sample.name, &WEAK_LOG_WORDS));
    // A ledger has an amount, and no receiver that skips a duplicate adds to its ledger.
    let is_ledger =
        keys.iter().any(|key| sample.has_amount(key)) && !(has_grown && skips_duplicates);
    let role = match (has_grown, has_log_name && !is_ledger, skips_duplicates) {
        _ if sample.histories.iter().any(|history| count_rows(history) != count_rows(first)) => {
            Role::Unstable
        }
        _ if sample.is_listed => Role::Effect,
        (false, ..) if sample.is_unique_per_event && has_word(sample.name, &CLAIM_WORDS) => {
            Role::Claim
        }
        (false, true, _) => Role::DeduplicatedLog,
        (false, false, _) | (true, false, false) => Role::Effect,
        (true, true, true) => Role::Log,
        (true, ..) => Role::Ambiguous,
    };
    let is_ambiguous = |key: &String| {
        !has_grown
            && !sample.is_listed
            && (skips_duplicates || has_word(key, &LOG_WORDS) || has_word(key, &WEAK_LOG_WORDS))
            && !sample.has_amount(key)
            && !has_same_values(&sample.duplicated_history, key)
    };
    let ambiguous_keys = keys.extract_if(.., is_ambiguous).collect();
    Classification { role, keys, ambiguous_keys, bookkeeping_keys }
}

impl TableSample<'_> {
    /// Whether the column `key` has an amount of the events, or a duplicate changes it by one.
    /// A key within a JSON value has none, since a log can have a copy of the request.
    fn has_amount(&self, key: &str) -> bool {
        let sum_values =
            |rows: &[Cells]| rows.iter().filter_map(|row| row.get(key)?.as_f64()).sum::<f64>();
        let is_amount = |number: f64| {
            // A provider counts in cents, which a receiver may convert.
            let candidates = self.amounts.iter().flat_map(|amount| [*amount, amount / 100.0]);
            // A counter of attempts or duplicates has the values 1 and 2.
            candidates
                .filter(|amount| *amount > 2.0)
                .any(|amount| (number.abs() - amount).abs() < 1e-6)
        };
        let mut stages = self.histories[0].iter().zip(&self.duplicated_history);
        !key.contains('.')
            && stages.any(|(rows, duplicated_rows)| {
                is_amount(sum_values(rows))
                    || is_amount(sum_values(duplicated_rows) - sum_values(rows))
            })
    }
}

/// Lists the values at `key` after each event, in an order that does not depend on the rows'.
fn list_values(history: &History, key: &str) -> Vec<Vec<String>> {
    let list_stage = |rows: &Vec<Cells>| {
        let mut values: Vec<_> = rows
            .iter()
            .map(|row| row.get(key).map(ToString::to_string).unwrap_or_default())
            .collect();
        values.sort();
        values
    };
    history.iter().map(list_stage).collect()
}

fn to_snake_case(name: &str) -> String {
    let mut text = String::new();
    for (index, character) in name.char_indices() {
        if character.is_uppercase() && name[..index].ends_with(char::is_lowercase) {
            text.push('_');
        }
        text.extend(character.to_lowercase());
    }
    text
}

/// Whether a word of `name`, in snake case or camel case, has one of `stems`. A short stem must
/// start the word, and a very short one must be the whole word or its plural.
pub fn has_word(name: &str, stems: &[&str]) -> bool {
    let is_match = |word: &str, stem: &&str| match stem.len() {
        // Django joins the words of a model's name, as in `auditlog`.
        5.. => word.contains(stem),
        4 => word.starts_with(stem),
        _ => word.trim_end_matches('s') == *stem,
    };
    to_snake_case(name).split(['_', '.']).any(|word| stems.iter().any(|stem| is_match(word, stem)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each object has one row, whose `id` differs. A duplicate leaves `duplicate_count` rows.
    fn build_sample(name: &str, duplicate_count: usize) -> TableSample<'_> {
        let build_row = |id: usize| {
            serde_json::from_value(json!({"id": id, "amount": 5, "attempts": 1})).unwrap()
        };
        TableSample {
            name,
            is_listed: false,
            is_unique_per_event: name.contains("event"),
            amounts: &[],
            histories: (0..2).map(|id| vec![vec![build_row(id)]]).collect(),
            duplicated_history: vec![vec![build_row(2); duplicate_count]],
        }
    }

    #[test]
    fn role_follows_the_name_and_the_reaction_to_a_duplicate() {
        for (name, duplicate_count, skips_duplicates, role) in [
            ("credits", 1, true, Role::Effect),
            ("credits", 2, false, Role::Effect),
            ("credits", 2, true, Role::Ambiguous),
            ("catalog", 1, true, Role::Effect),
            ("logins", 1, true, Role::Effect),
            ("AuditLog", 2, true, Role::Log),
            ("email_logs", 2, false, Role::Ambiguous),
            ("email_logs", 1, true, Role::DeduplicatedLog),
            ("payout_requests", 1, true, Role::Effect),
            ("webhook_requests", 2, true, Role::Log),
            ("processed_events", 1, true, Role::Claim),
        ] {
            let samples = [build_sample(name, duplicate_count), build_sample("invoices", 1)];
            let class = classify_tables(&samples, skips_duplicates, false).remove(0);
            assert_eq!((class.role, class.keys), (role, ["amount".into()].into()), "{name}");
        }
    }

    #[test]
    fn table_with_an_amount_is_a_log_only_if_a_skipped_duplicate_adds_a_row() {
        for (duplicate_count, skips_duplicates, role) in
            [(1, true, Role::Effect), (2, false, Role::Effect), (2, true, Role::Log)]
        {
            let sample =
                TableSample { amounts: &[5.0], ..build_sample("credit_history", duplicate_count) };
            assert_eq!(classify_table(&sample, skips_duplicates).role, role);
        }
    }

    #[test]
    fn column_with_an_amount_is_compared_whatever_its_name() {
        let build_history = |count: u32| {
            let row = json!({
                "balance": 100 + 4200 * count, "locked_funds": 42 * count, "released": 7, "entries": 7,
                "deliveries": count, "attempts": count,
            });
            vec![vec![serde_json::from_value(row).unwrap()]]
        };
        let sample = TableSample {
            amounts: &[4200.0],
            histories: vec![build_history(1)],
            duplicated_history: build_history(2),
            ..build_sample("accounts", 1)
        };
        let class = classify_table(&sample, true);
        assert_eq!(Vec::from_iter(class.keys), ["balance", "entries", "locked_funds", "released"]);
        assert_eq!(Vec::from_iter(class.ambiguous_keys), ["deliveries"]);
        assert_eq!(Vec::from_iter(class.bookkeeping_keys), ["attempts"]);
    }

    #[test]
    fn listed_table_and_only_table_are_effects() {
        let listed = [
            TableSample { is_listed: true, ..build_sample("audit_log", 2) },
            build_sample("invoices", 1),
        ];
        assert_eq!(classify_tables(&listed, true, false)[0].role, Role::Effect);
        assert_eq!(
            classify_tables(&[build_sample("events", 1)], true, false)[0].role,
            Role::Effect
        );
    }
}
