//! The report of an audit or a drill: which checks run, their results, and the exit status.
//!
//! `model`, `finding` and `evidence` define the content. `description` renders one check as lines
//! of text, which the text, JSON and JUnit formats share.

mod description;
mod evidence;
mod files;
mod finding;
mod flags;
mod html;
mod json;
mod junit;
mod model;
mod reporter;
mod status;
mod text;

pub use self::{
    evidence::{Evidence, Exchange, RecordedMessage, Sequence},
    files::report_usage_error,
    finding::{Finding, StatementRow, StatementTrace},
    flags::ReportFlags,
    model::ReportEntry,
    reporter::Reporter,
    status::CheckStatus,
};
