//! What the drill has inferred about the effects, and the state that follows from an object's rows.

use std::collections::BTreeSet;

use hookproof_proto::text::escape_controls;
use serde_json::{Map, Value};

use super::{
    classify::{Classification, Role},
    expectations::CALLS_KEY,
    normalize::Cells,
    queries::Layout,
};

pub const AMBIGUITY_ADVICE: &str =
    "database.tables decides: list the tables that have the effects, and no log";
pub const LINK_ADVICE: &str = "give each object a row of its own, as with \"cus_{{object_id}}\" in \
    the events, and create it in hooks.setup if it must exist";

pub struct EffectModel {
    pub layout: Layout,
    /// For each linked table that `database.tables` does not exclude, its index in `layout`.
    pub classes: Vec<(usize, Classification)>,
    /// The tables that changed, and none of whose rows refers to an object.
    pub unlinked_names: Vec<String>,
    /// After each event, an object's number of rows in each table of `layout`.
    pub row_counts: Vec<Vec<usize>>,
    pub has_calls: bool,
    pub has_unlinked_calls: bool,
}

impl EffectModel {
    pub fn iter_indexes(&self, role: Role) -> impl Iterator<Item = usize> {
        self.classes.iter().filter(move |(_, class)| class.role == role).map(|(index, _)| *index)
    }

    /// `rows` has an object's rows for each table of the layout.
    pub fn build_state(&self, rows: &[Vec<Cells>], calls: &[String]) -> Value {
        let mut state = Map::new();
        for (index, class) in self.classes.iter().filter(|(_, class)| class.role == Role::Effect) {
            let select_cells = |cells: &Cells| {
                let cells = cells.iter().filter(|(key, _)| class.keys.contains(*key));
                Value::Object(cells.map(|(key, value)| (key.clone(), value.clone())).collect())
            };
            let mut rows: Vec<_> = rows[*index].iter().map(select_cells).collect();
            rows.sort_by_cached_key(Value::to_string);
            state.insert(self.layout.tables[*index].name.clone(), rows.into());
        }
        if self.has_calls {
            state.insert(CALLS_KEY.into(), calls.into());
        }
        state.into()
    }

    /// Lists the tables and columns that a duplicate changes, and that may or may not be effects.
    pub fn list_ambiguous_names(&self) -> Vec<String> {
        [self.list_names(Role::Ambiguous), self.list_columns(|class| &class.ambiguous_keys)]
            .concat()
    }

    fn list_columns(&self, get_keys: fn(&Classification) -> &BTreeSet<String>) -> Vec<String> {
        let mut names = Vec::new();
        for (index, class) in self.classes.iter().filter(|(_, class)| class.role == Role::Effect) {
            let table = &self.layout.tables[*index].name;
            names.extend(
                get_keys(class).iter().map(|key| escape_controls(&format!("{table}.{key}"))),
            );
        }
        names
    }

    pub fn list_names(&self, role: Role) -> Vec<String> {
        self.iter_indexes(role)
            .map(|index| escape_controls(&self.layout.tables[index].name))
            .collect()
    }

    /// Says what is compared and what is not, in one line for each reason.
    pub fn format_summary(&self) -> String {
        let mut effects = self.list_names(Role::Effect);
        effects.extend(self.has_calls.then(|| CALLS_KEY.into()));
        let mut unlinked: Vec<_> =
            self.unlinked_names.iter().map(|name| escape_controls(name)).collect();
        unlinked.extend(self.has_unlinked_calls.then(|| format!("some {CALLS_KEY}")));
        let scanned =
            self.iter_indexes(Role::Effect).filter(|index| self.layout.is_scanned(*index));
        let lines = [
            ("effects", effects),
            ("not compared, as claims of event ids", self.list_names(Role::Claim)),
            (
                "not compared, as logs",
                [self.list_names(Role::Log), self.list_names(Role::DeduplicatedLog)].concat(),
            ),
            ("not compared, as bookkeeping", self.list_columns(|class| &class.bookkeeping_keys)),
            (
                "not compared, since a duplicate changes them as it would a log",
                self.list_ambiguous_names(),
            ),
            (
                "not compared, since equal events give them different numbers of rows",
                self.list_names(Role::Unstable),
            ),
            ("not compared, since they do not refer to the object or its events", unlinked),
            (
                "scanned at each read, until the column that refers to the object has an index",
                scanned.map(|index| escape_controls(&self.layout.tables[index].name)).collect(),
            ),
        ];
        let lines = lines.iter().filter(|(_, names)| !names.is_empty());
        let mut lines: Vec<_> =
            lines.map(|(label, names)| format!("{label}: {}", names.join(", "))).collect();
        if self.classes.iter().any(|(_, class)| !matches!(class.role, Role::Effect | Role::Claim)) {
            lines.push(
                "database.tables decides otherwise, by listing the tables that have the effects"
                    .into(),
            );
        }
        lines.join("\n")
    }
}
