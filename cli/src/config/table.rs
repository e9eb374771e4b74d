//! Reads one TOML table key by key.

use std::{fmt::Display, path::Path};

use hookproof_proto::{ValidationError, text::quote_text};
use toml::{Spanned, de::DeTable};

use super::{
    source::SourceFile,
    value::{FromToml, Value, format_type_mismatch},
};
use crate::process::{masker::SecretMasker, shell::UserCommand};

/// An unknown key with at least this Jaro similarity to a known key is reported as a typo of it.
const MIN_TYPO_SIMILARITY_PERCENT: u32 = 85;

/// Keys match in any letter case, and with `-` for `_`. An invalid value is reported as an error
/// and read as absent, so that parsing continues and finds the remaining errors.
pub struct Table<'a> {
    source: &'a SourceFile,
    /// The table's name in error messages, such as `signing.custom`. Empty for the root table.
    path: String,
    byte_offset: usize,
    entries: Vec<Entry<'a>>,
    requested_keys: Vec<&'static str>,
    /// The number of errors in the file before this table was read.
    initial_error_count: usize,
}

struct Entry<'a> {
    normalized_key: String,
    raw_key: &'a str,
    byte_offset: usize,
    value: &'a Spanned<Value<'a>>,
}

impl<'a> Table<'a> {
    /// Passes `raw_table` to `read_fields`, and then reports each key that was not requested.
    pub(super) fn read_entries<T>(
        source: &'a SourceFile,
        path: String,
        byte_offset: usize,
        raw_table: &'a DeTable<'a>,
        read_fields: impl FnOnce(&mut Table<'_>) -> Option<T>,
    ) -> Option<T> {
        let entries = raw_table.iter().map(|(key, value)| Entry {
            normalized_key: key.get_ref().to_lowercase().replace('-', "_"),
            raw_key: key.get_ref(),
            byte_offset: key.span().start,
            value,
        });
        let mut table = Self {
            source,
            path,
            byte_offset,
            entries: entries.collect(),
            requested_keys: Vec::new(),
            initial_error_count: source.count_errors(),
        };
        let value = read_fields(&mut table);
        table.report_unknown_keys();
        value
    }

    pub fn get_value<T: FromToml>(&mut self, key: &'static str) -> Option<T> {
        self.convert_value(key, Ok::<T, String>)
    }

    /// Reads a value and converts it. An error from `convert` is reported on the value's line.
    pub fn convert_value<T: FromToml, U, E: Display>(
        &mut self,
        key: &'static str,
        convert: impl FnOnce(T) -> Result<U, E>,
    ) -> Option<U> {
        let result = T::from_toml(self.request_key(key)?.get_ref())
            .and_then(|value| convert(value).map_err(|error| error.to_string()));
        match result {
            Ok(value) => Some(value),
            Err(message) => {
                self.report_error(key, message);
                None
            }
        }
    }

    /// Reads a value, and reports an error if `key` is absent.
    pub fn require_value<T: FromToml>(&mut self, key: &'static str) -> Option<T> {
        if !self.has_key(key) {
            self.report_error(key, "is required");
        }
        self.get_value(key)
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.find_entry(key).is_some()
    }

    /// Returns the raw value without marking `key` as known, for a key that accepts several types.
    pub fn peek_value(&self, key: &str) -> Option<&'a Value<'a>> {
        self.find_entry(key).map(|entry| entry.value.get_ref())
    }

    /// Reads a shell command that runs in the file's directory.
    pub fn get_command(&mut self, key: &'static str) -> Option<UserCommand> {
        let line = self.convert_value(key, |line: String| {
            if line.trim().is_empty() { Err("is empty; give a command") } else { Ok(line) }
        })?;
        Some(UserCommand {
            key: self.qualify_key(key),
            line,
            working_directory: self.get_directory().into(),
            secrets: self.source.secrets.clone(),
        })
    }

    /// Masks `secrets` in the displayed output of every command of this file.
    pub fn register_secrets(&self, secrets: &[String]) {
        self.source.secrets.add_secrets(secrets);
    }

    /// Returns the masker that every command of this file shares.
    pub fn get_masker(&self) -> SecretMasker {
        self.source.secrets.clone()
    }

    /// Returns the file's directory, which relative paths are resolved against.
    pub fn get_directory(&self) -> &'a Path {
        &self.source.directory
    }

    /// Reads the table `[key]`, if it is present.
    pub fn read_table<T>(
        &mut self,
        key: &'static str,
        read_fields: impl FnOnce(&mut Table<'_>) -> Option<T>,
    ) -> Option<T> {
        let value = self.request_key(key)?;
        self.read_nested_table(self.qualify_key(key), value, read_fields)
    }

    /// Reads each table `[[key]]`. A single table `[key]` is read as a list of one.
    pub fn read_tables<T>(
        &mut self,
        key: &'static str,
        mut read_fields: impl FnMut(&mut Table<'_>) -> Option<T>,
    ) -> Vec<T> {
        let Some(value) = self.request_key(key) else { return Vec::new() };
        let items = match value.get_ref().as_array() {
            Some(array) => &array[..],
            None => std::slice::from_ref(value),
        };
        let read_item = |(index, item)| {
            let path = format!("{}[{index}]", self.qualify_key(key));
            self.read_nested_table(path, item, &mut read_fields)
        };
        items.iter().enumerate().filter_map(read_item).collect()
    }

    /// Reports an error on the line of `field`, which may be a path such as `secrets[1]` or
    /// `custom.id_header`. If that key is absent, the error is reported on the table's own line.
    pub fn report_error(&self, field: &str, message: impl Display) {
        let message = format!("{}: {message}", self.qualify_key(field));
        self.source.record_error(self.locate_field(field), message);
    }

    /// Reports the error, if any, from validating the values that were read from this table. If
    /// the table already has an error, this one is omitted, because it may be only a consequence.
    pub fn check_validation<T>(&self, result: Result<T, ValidationError>) -> Option<T> {
        if self.source.count_errors() > self.initial_error_count {
            return None;
        }
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                self.report_error(&error.field, error.problem);
                None
            }
        }
    }

    fn find_entry(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.normalized_key == key)
    }

    /// Returns the byte offset of `field`, or of the nearest enclosing key or table that exists.
    fn locate_field(&self, field: &str) -> usize {
        let key = field.split(['.', '[']).next().unwrap_or(field);
        let Some(entry) = self.find_entry(key) else { return self.byte_offset };
        if let Some((_, nested_key)) = field.split_once('.')
            && let Some(nested_value) = entry.value.get_ref().get(nested_key)
        {
            return nested_value.span().start;
        }
        entry.byte_offset
    }

    /// Marks `key` as known and returns its value. Two spellings of the same key are an error.
    fn request_key(&mut self, key: &'static str) -> Option<&'a Spanned<Value<'a>>> {
        if !self.requested_keys.contains(&key) {
            self.requested_keys.push(key);
        }
        let mut matches = self.entries.iter().filter(|entry| entry.normalized_key == key);
        let first = matches.next()?;
        if let Some(duplicate) = matches.next() {
            let message = format!("{}: is given twice; keep one", self.qualify_key(key));
            self.source.record_error(duplicate.byte_offset, message);
        }
        Some(first.value)
    }

    fn read_nested_table<T>(
        &self,
        path: String,
        value: &'a Spanned<Value<'a>>,
        read_fields: impl FnOnce(&mut Table<'_>) -> Option<T>,
    ) -> Option<T> {
        let byte_offset = value.span().start;
        let Some(raw_table) = value.get_ref().as_table() else {
            let message = format_type_mismatch("a table", value.get_ref());
            self.source.record_error(byte_offset, format!("{path}: {message}"));
            return None;
        };
        Table::read_entries(self.source, path, byte_offset, raw_table, read_fields)
    }

    fn qualify_key(&self, key: &str) -> String {
        format!("{}.{key}", self.path).trim_matches('.').into()
    }

    fn report_unknown_keys(&self) {
        let location =
            if self.path.is_empty() { "at the top".into() } else { format!("in [{}]", self.path) };
        for entry in &self.entries {
            if self.requested_keys.contains(&entry.normalized_key.as_str()) {
                continue;
            }
            let advice = match self.find_similar_key(&entry.normalized_key) {
                Some(similar_key) => format!("did you mean {similar_key}?"),
                None => format!("the keys here are {}", self.requested_keys.join(", ")),
            };
            let message = format!("unknown key {} {location}; {advice}", quote_text(entry.raw_key));
            self.source.record_error(entry.byte_offset, message);
        }
    }

    fn find_similar_key(&self, unknown_key: &str) -> Option<&'static str> {
        let compute_similarity = |key: &&str| (strsim::jaro(unknown_key, key) * 100.0) as u32;
        let closest_key = self.requested_keys.iter().copied().max_by_key(compute_similarity)?;
        (compute_similarity(&closest_key) >= MIN_TYPO_SIMILARITY_PERCENT).then_some(closest_key)
    }
}
