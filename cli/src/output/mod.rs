//! Prints results to standard output, and everything else to standard error. Colour is used only
//! on a terminal.

mod console;
pub mod endpoint_health;
mod flags;
pub mod format;
mod layout;
mod listing;

pub use self::{
    console::{
        BOLD_STYLE, DIM_STYLE, ERROR_STYLE, PROGRESS_INTERVAL, SUCCESS_STYLE, WARNING_STYLE,
        apply_style, print_error, print_json, print_line, print_status,
    },
    flags::OutputFlags,
    layout::{format_table, indent_lines},
    listing::ListPrinter,
};
