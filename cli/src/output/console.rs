//! Writes styled lines to standard output and standard error.

use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use anstyle::{AnsiColor, Style};

/// The time before the first progress message, and between messages. Shorter work prints none.
pub const PROGRESS_INTERVAL: Duration = Duration::from_secs(4);

pub const SUCCESS_STYLE: Style = AnsiColor::Green.on_default().bold();
pub const ERROR_STYLE: Style = AnsiColor::Red.on_default().bold();
pub const WARNING_STYLE: Style = AnsiColor::Yellow.on_default().bold();
pub const BOLD_STYLE: Style = Style::new().bold();
pub const DIM_STYLE: Style = Style::new().dimmed();

pub fn apply_style(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Prints a line to standard output. Unlike `println!`, it does not panic on a broken pipe.
pub fn print_line(text: impl Display) -> io::Result<()> {
    anstream::stdout().write_all(format!("{text}\n").as_bytes())
}

pub fn print_json(value: &serde_json::Value) -> io::Result<()> {
    io::stdout().write_all(format!("{value}\n").as_bytes())
}

/// Prints progress or advice to standard error. A write error is ignored, because a closed
/// standard error must not stop the command.
pub fn print_status(text: impl Display) {
    let _ = anstream::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn print_error(text: impl Display) {
    print_status(format_args!("{} {text}", apply_style(ERROR_STYLE, "error:")));
}
