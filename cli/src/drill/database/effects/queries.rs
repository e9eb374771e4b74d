//! Builds the SQL that reads rows. Names are quoted, and every value is a parameter of type `text[]`.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    catalog::{Table, quote_identifier},
    links::{Link, LinkRule},
};
use crate::drill::database::object_ids::{IdForm, IdKind, ObjectIds};

/// Bounds the rows that other activity in the database can add to one table's changes.
const MAX_CHANGED_ROWS: usize = 5000;

/// It returns the index of a table and one of its rows as JSON.
#[derive(Default)]
pub struct RowQuery {
    selects: Vec<String>,
    pub parameters: Vec<Vec<String>>,
}

/// What is known about the tables.
#[derive(Default)]
pub struct Layout {
    pub tables: Vec<Table>,
    /// The first transaction id of the drill.
    pub start_xid: u32,
    /// The large tables whose new rows were found only by a scan.
    pub scanned_indexes: BTreeSet<usize>,
    pub links: BTreeMap<usize, Link>,
}

impl RowQuery {
    /// Returns `None` if the query has no table.
    pub fn to_sql(&self) -> Option<String> {
        (!self.selects.is_empty()).then(|| self.selects.join(" UNION ALL "))
    }

    fn add_select(&mut self, index: usize, table: &Table, condition: &str) {
        self.selects.push(format!(
            "(SELECT {index}, to_jsonb(hookproof_row.*)::text FROM {} hookproof_row WHERE {condition} LIMIT {MAX_CHANGED_ROWS})",
            table.name
        ));
    }

    /// Returns the condition that the column equals one of `values`.
    fn format_equality(
        &mut self,
        table: &Table,
        column_index: usize,
        values: Vec<String>,
    ) -> String {
        let column = &table.columns[column_index];
        self.parameters.push(values);
        let (name, number) = (quote_identifier(&column.name), self.parameters.len());
        format!("{name} = ANY (${number}::text[]::{}[])", column.type_name)
    }
}

impl Layout {
    /// Selects the rows that were written since the drill began. In a large table, these are the
    /// new rows, and those that an index finds by an id of `objects` or one of `keys`.
    pub fn build_change_query(&self, objects: &[ObjectIds], keys: &[String]) -> RowQuery {
        let mut query = RowQuery::default();
        let is_recent = format!("age(xmin) BETWEEN 0 AND age('{}'::xid)", self.start_xid);
        let list_ids = |form| {
            let kinds =
                objects.iter().flat_map(|ids| [(ids, IdKind::Object), (ids, IdKind::Event)]);
            kinds
                .flat_map(move |(ids, kind)| ids.iter_texts(kind, form))
                .map(String::from)
                .collect::<Vec<_>>()
        };
        for (index, table) in self.tables.iter().enumerate() {
            if !table.is_large() || self.scanned_indexes.contains(&index) {
                query.add_select(index, table, &is_recent);
                continue;
            }
            let new_rows = table.format_new_row_condition();
            if let Some(condition) = &new_rows {
                query.add_select(index, table, &format!("{condition} AND {is_recent}"));
            }
            for (column_index, column) in
                table.columns.iter().enumerate().filter(|(_, column)| column.is_indexed)
            {
                let values = match column {
                    _ if column.is_text() => {
                        [keys, &list_ids(IdForm::Hex), &list_ids(IdForm::Number)].concat()
                    }
                    _ if column.is_uuid() => list_ids(IdForm::Uuid),
                    _ if column.is_integer() => list_ids(IdForm::Number),
                    _ => continue,
                };
                let equality = query.format_equality(table, column_index, values);
                query.add_select(index, table, &equality);
            }
        }
        query
    }

    /// Selects the rows of one object in each of the linked tables at `indexes`.
    pub fn build_object_query(
        &self,
        indexes: impl Iterator<Item = usize>,
        ids: &ObjectIds,
    ) -> RowQuery {
        let mut query = RowQuery::default();
        for index in indexes {
            let condition = self.format_link_condition(index, ids, &mut query);
            query.add_select(index, &self.tables[index], &condition);
        }
        query
    }

    /// Whether each read of the linked table at `index` scans all of a large table.
    pub fn is_scanned(&self, index: usize) -> bool {
        self.scanned_indexes.contains(&index) && !self.has_indexed_link(index)
    }

    /// Whether the new rows of the table at `index` are found only by their pages, if at all.
    pub fn can_miss_rows(&self, index: usize) -> bool {
        let table = &self.tables[index];
        table.is_large() && table.serial_start.is_none() && !self.has_indexed_link(index)
    }

    fn has_indexed_link(&self, index: usize) -> bool {
        self.links.get(&index).is_some_and(|link| {
            self.tables[index].columns[link.column_index].is_indexed
                && link.rule != LinkRule::Contains
        })
    }

    fn format_link_condition(&self, index: usize, ids: &ObjectIds, query: &mut RowQuery) -> String {
        let (table, link) = (&self.tables[index], &self.links[&index]);
        let column = quote_identifier(&table.columns[link.column_index].name);
        let condition = match &link.rule {
            LinkRule::Equals(patterns) => {
                let values = patterns.iter().flat_map(|pattern| {
                    let texts = ids.iter_texts(pattern.kind, pattern.form);
                    texts.map(|id| [&pattern.prefix, id, &pattern.suffix].concat())
                });
                query.format_equality(table, link.column_index, values.collect())
            }
            LinkRule::Contains => {
                query
                    .parameters
                    .push(ids.iter_numbers().map(|number| format!("%{number}%")).collect());
                format!("{column}::text LIKE ANY (${}::text[])", query.parameters.len())
            }
            LinkRule::Joins { table_index, column: other_column } => format!(
                "{column} = ANY (ARRAY(SELECT {} FROM {} WHERE {}))",
                quote_identifier(other_column),
                self.tables[*table_index].name,
                self.format_link_condition(*table_index, ids, query)
            ),
        };
        let needs_range = table.is_large()
            && !self.has_indexed_link(index)
            && !self.scanned_indexes.contains(&index);
        match table.format_new_row_condition().filter(|_| needs_range) {
            Some(new_rows) => format!("{new_rows} AND {condition}"),
            None => condition,
        }
    }
}
