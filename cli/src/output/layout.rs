//! Aligns and indents text.

const COLUMN_GAP: usize = 2;

/// Formats rows with aligned columns. Cells must contain no escape sequences, which would count
/// toward their width.
pub fn format_table(rows: &[Vec<String>]) -> String {
    let column_count = rows.iter().map(Vec::len).max().unwrap_or(0);
    let mut widths = vec![0; column_count];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    let format_row = |row: &Vec<String>| {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(&widths) {
            // A format specifier is not used, because it panics on a width above `u16::MAX`.
            line += cell;
            line += &" ".repeat(width + COLUMN_GAP - cell.chars().count());
        }
        line.trim_end().to_owned()
    };
    rows.iter().map(format_row).collect::<Vec<_>>().join("\n")
}

pub fn indent_lines(text: &str, columns: usize) -> String {
    let margin = " ".repeat(columns);
    let lines = text.lines().map(|line| format!("{margin}{line}").trim_end().to_owned());
    lines.collect::<Vec<_>>().join("\n")
}
