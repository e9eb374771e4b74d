//! The statements that are the same for each table of an id and an immutable value.

use crate::store::changes::RowTable;

pub struct RowStatements {
    /// Takes the id to start after, and a limit.
    pub select_sizes: &'static str,
    /// Takes an array of ids.
    pub select_values: &'static str,
    /// Takes an array of ids, and an array of values.
    pub update_values: &'static str,
}

pub fn get_row_statements(table: RowTable) -> RowStatements {
    macro_rules! build_statements {
        ($table:literal, $column:literal) => {
            RowStatements {
                select_sizes: concat!(
                    "SELECT id, octet_length(",
                    $column,
                    ") FROM ",
                    $table,
                    " WHERE id > $1 ORDER BY id LIMIT $2"
                ),
                select_values: concat!(
                    "SELECT id, ",
                    $column,
                    " FROM ",
                    $table,
                    " WHERE id = ANY ($1) ORDER BY id"
                ),
                update_values: concat!(
                    "UPDATE ",
                    $table,
                    " t SET ",
                    $column,
                    " = n.value FROM unnest($1::bigint[], $2::bytea[]) n (id, value) WHERE t.id = n.id"
                ),
            }
        };
    }
    match table {
        RowTable::Specs => build_statements!("hookproof_specs", "spec"),
        RowTable::Payloads => build_statements!("hookproof_payloads", "payload"),
        RowTable::Events => build_statements!("hookproof_events", "event"),
    }
}
