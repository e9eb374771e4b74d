//! Prints a list page by page, so that memory use does not grow with its length.

use std::io::{self, Write};

use hookproof_proto::to_json;

use super::{console, flags::OutputFlags, layout};

pub struct ListPrinter {
    output: OutputFlags,
    /// The plural noun for the items, which is also the list's key in JSON.
    name: &'static str,
    column_names: &'static [&'static str],
    has_printed_items: bool,
}

impl ListPrinter {
    pub fn new(
        output: OutputFlags,
        name: &'static str,
        column_names: &'static [&'static str],
    ) -> Self {
        Self { output, name, column_names, has_printed_items: false }
    }

    pub fn print_page<M: prost::Name>(
        &mut self,
        items: &[M],
        format_row: impl Fn(&M) -> Vec<String>,
    ) -> io::Result<()> {
        self.print_items(items, to_json, format_row)
    }

    /// Like `print_page`, and appends the result of `format_annotation` to each row of text.
    pub fn print_annotated_page<M: prost::Name>(
        &mut self,
        items: &[M],
        format_row: impl Fn(&M) -> Vec<String>,
        format_annotation: impl Fn(&M) -> String,
    ) -> io::Result<()> {
        self.print_rows(items, to_json, format_row, format_annotation)
    }

    /// Like `print_page`, for items that are not API messages.
    pub fn print_items<T>(
        &mut self,
        items: &[T],
        to_json: impl Fn(&T) -> serde_json::Value,
        format_row: impl Fn(&T) -> Vec<String>,
    ) -> io::Result<()> {
        self.print_rows(items, to_json, format_row, |_| String::new())
    }

    fn print_rows<T>(
        &mut self,
        items: &[T],
        to_json: impl Fn(&T) -> serde_json::Value,
        format_row: impl Fn(&T) -> Vec<String>,
        format_annotation: impl Fn(&T) -> String,
    ) -> io::Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        let is_first_page = !self.has_printed_items;
        self.has_printed_items = true;
        if self.output.is_json() {
            let items: Vec<_> = items.iter().map(|item| to_json(item).to_string()).collect();
            let prefix = if is_first_page { format!(r#"{{"{}":["#, self.name) } else { ",".into() };
            return io::stdout().write_all((prefix + &items.join(",")).as_bytes());
        }
        let mut rows = Vec::new();
        if is_first_page {
            rows.push(self.column_names.iter().map(ToString::to_string).collect());
        }
        rows.extend(items.iter().map(format_row));
        let table = layout::format_table(&rows);
        let header_annotation = is_first_page.then(String::new);
        let mut annotations =
            header_annotation.into_iter().chain(items.iter().map(format_annotation));
        let lines: Vec<_> = table
            .lines()
            .map(|line| line.to_owned() + &annotations.next().unwrap_or_default())
            .collect();
        console::print_line(lines.join("\n"))
    }

    pub fn finish_list(self) -> io::Result<()> {
        match (self.output.is_json(), self.has_printed_items) {
            (true, true) => console::print_line("]}"),
            (true, false) => console::print_json(&serde_json::json!({ self.name: [] })),
            (false, true) => Ok(()),
            (false, false) => console::print_line(format_args!("no {}", self.name)),
        }
    }
}
