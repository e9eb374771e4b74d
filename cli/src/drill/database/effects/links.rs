//! Infers how the rows of each table refer to an object, from the rows that some objects caused.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::catalog::{Column, Table};
use crate::drill::database::object_ids::{IdForm, IdKind, ObjectIds};

/// A longer value is a document, whose other parts can vary.
const MAX_KEY_LENGTH: usize = 100;

pub type Row = Map<String, Value>;

/// A value that is an id between constant texts, such as `in_` and nothing.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyPattern {
    pub kind: IdKind,
    pub form: IdForm,
    pub prefix: String,
    pub suffix: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LinkRule {
    Equals(BTreeSet<KeyPattern>),
    /// The column's text has an id somewhere.
    Contains,
    /// The column equals one of another table's rows for the object.
    Joins {
        table_index: usize,
        column: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Link {
    pub column_index: usize,
    pub rule: LinkRule,
    /// A unique index has the event's id, so that an event can have only one row.
    pub is_unique_per_event: bool,
}

/// The rows of a table that belong to an object, each with that object's index.
type OwnedRows<'a> = Vec<(usize, &'a Row)>;

/// `rows` has the rows of each of `tables` that changed while `objects` received their events.
/// The result is keyed by the table's index.
pub fn infer_links(
    tables: &[Table],
    rows: &[Vec<Row>],
    objects: &[ObjectIds],
) -> BTreeMap<usize, Link> {
    let mut linked = BTreeMap::new();
    for (index, table) in tables.iter().enumerate() {
        linked.extend(find_direct_link(table, &rows[index], objects).map(|found| (index, found)));
    }
    loop {
        let mut unlinked = (0..tables.len()).filter(|index| !linked.contains_key(index));
        let found = unlinked
            .find_map(|index| Some((index, find_join(tables, index, &rows[index], &linked)?)));
        let Some((index, found)) = found else { break };
        linked.insert(index, found);
    }
    linked.into_iter().map(|(index, (link, _))| (index, link)).collect()
}

fn format_cell(row: &Row, column: &str) -> Option<String> {
    match row.get(column)? {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        value => Some(value.to_string()),
    }
}

/// Prefers the column that links the most rows, and then the one that is the fastest to search.
fn find_direct_link<'a>(
    table: &Table,
    rows: &'a [Row],
    objects: &[ObjectIds],
) -> Option<(Link, OwnedRows<'a>)> {
    let mut is_unique_per_event = false;
    let mut candidates = Vec::new();
    for (column_index, column) in table.columns.iter().enumerate() {
        let (mut owned_rows, mut patterns) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
        let mut is_key = column.is_text() || column.is_integer() || column.is_uuid();
        for row in rows {
            let Some(text) = format_cell(row, &column.name) else { continue };
            let Some((owner, (kind, form, id))) = objects
                .iter()
                .enumerate()
                .find_map(|(index, ids)| Some((index, ids.find_id(&text)?)))
            else {
                continue;
            };
            let (prefix, suffix) = text.split_once(id).expect("`find_id` has found it");
            let pattern = KeyPattern { kind, form, prefix: prefix.into(), suffix: suffix.into() };
            patterns.entry(pattern).or_default().insert(owner);
            owned_rows.push((owner, row));
            is_key &= text.len() <= MAX_KEY_LENGTH && !text.starts_with('{');
            is_unique_per_event |= column.is_unique && kind == IdKind::Event;
        }
        // A pattern that only one object has includes something that varies.
        is_key &= patterns.values().all(|owners| owners.len() > 1);
        let has_object_id = patterns.keys().all(|pattern| pattern.kind == IdKind::Object);
        let rank = (owned_rows.len(), is_key, column.is_indexed, has_object_id);
        let rule = if is_key {
            LinkRule::Equals(patterns.into_keys().collect())
        } else {
            LinkRule::Contains
        };
        candidates.push((rank, column_index, rule, owned_rows));
    }
    let (_, column_index, rule, owned_rows) =
        candidates.into_iter().max_by_key(|candidate| candidate.0)?;
    (!owned_rows.is_empty())
        .then_some((Link { column_index, rule, is_unique_per_event }, owned_rows))
}

fn find_join<'a>(
    tables: &[Table],
    table_index: usize,
    rows: &'a [Row],
    linked: &BTreeMap<usize, (Link, OwnedRows<'a>)>,
) -> Option<(Link, OwnedRows<'a>)> {
    let table = &tables[table_index];
    let mut candidates = Vec::new();
    for (&other_index, (_, other_rows)) in linked.iter().filter(|_| !rows.is_empty()) {
        let other = &tables[other_index];
        for (column_index, column) in table.columns.iter().enumerate() {
            let is_related = |other_column: &&Column| {
                is_reference(column, other, other_column)
                    || is_reference(other_column, table, column)
            };
            for other_column in other.columns.iter().filter(is_related) {
                let mut owners = BTreeMap::<_, BTreeSet<_>>::new();
                for (owner, row) in other_rows {
                    owners.entry(format_cell(row, &other_column.name)).or_default().insert(*owner);
                }
                owners.remove(&None);
                // A row that several objects refer to is shared, and no effect of one.
                if owners.values().any(|owners| owners.len() > 1) {
                    continue;
                }
                let find_owner =
                    |row| Some((*owners.get(&format_cell(row, &column.name))?.first()?, row));
                let owned_rows: Vec<_> = rows.iter().filter_map(find_owner).collect();
                let rule =
                    LinkRule::Joins { table_index: other_index, column: other_column.name.clone() };
                candidates
                    .push((Link { column_index, rule, is_unique_per_event: false }, owned_rows));
            }
        }
    }
    candidates.into_iter().filter(|(_, rows)| !rows.is_empty()).max_by_key(|(_, rows)| rows.len())
}

/// Whether `column` has a foreign key to `target`, or else a name such as `invoice_id` that implies one.
fn is_reference(column: &Column, target_table: &Table, target: &Column) -> bool {
    if let Some((table_name, column_name)) = &column.reference {
        return (table_name, column_name) == (&target_table.name, &target.name);
    }
    let name = column.name.to_lowercase();
    let stem = name.strip_suffix("id").unwrap_or_default().trim_end_matches(['_', 'y']);
    target.name == "id"
        && !stem.is_empty()
        && column.is_integer() == target.is_integer()
        && column.is_uuid() == target.is_uuid()
        && target_table.get_short_name().to_lowercase().contains(stem)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::drill::file::generate_id;

    fn build_table(name: &str, columns: &[(&str, &str)]) -> Table {
        let build_column = |(name, type_name): &(&str, &str)| Column {
            name: name.to_string(),
            type_name: type_name.to_string(),
            ..Default::default()
        };
        Table {
            name: name.into(),
            columns: columns.iter().map(build_column).collect(),
            ..Default::default()
        }
    }

    #[test]
    fn rows_are_linked_by_key_by_content_and_by_reference_unless_they_are_shared() {
        let ids = [generate_id(), generate_id()];
        let objects = ids.each_ref().map(|id| ObjectIds::new(id, []));
        let tables = [
            build_table(
                "invoices",
                &[("id", "integer"), ("external_id", "text"), ("account_id", "integer")],
            ),
            build_table("credits", &[("id", "integer"), ("invoice_id", "integer")]),
            build_table("notes", &[("body", "text")]),
            build_table("accounts", &[("id", "integer")]),
        ];
        let build_rows = |build: &dyn Fn(usize) -> Value| -> Vec<Row> {
            (0..2).map(|index| serde_json::from_value(build(index)).unwrap()).collect()
        };
        let rows = [
            build_rows(
                &|index| json!({"id": index + 5, "external_id": format!("in_{}", ids[index]), "account_id": 1}),
            ),
            build_rows(&|index| json!({"id": index, "invoice_id": index + 5})),
            build_rows(&|index| json!({"body": format!("note {index} on {}", ids[index])})),
            build_rows(&|_| json!({"id": 1})),
        ];
        let links = infer_links(&tables, &rows, &objects);
        let pattern = KeyPattern {
            kind: IdKind::Object,
            form: IdForm::Hex,
            prefix: "in_".into(),
            suffix: String::new(),
        };
        let rules: Vec<_> =
            links.into_iter().map(|(index, link)| (index, link.column_index, link.rule)).collect();
        assert_eq!(
            rules,
            [
                (0, 1, LinkRule::Equals([pattern].into())),
                (1, 1, LinkRule::Joins { table_index: 0, column: "id".into() }),
                (2, 0, LinkRule::Contains),
            ]
        );
    }
}
