//! Parses and validates a drill file.

mod case;
mod content;
mod database;
mod drill;
mod event;
mod expectation;
mod fields;
mod hooks;
mod ids;
mod probe;
mod provider;
mod status_set;
mod template;

pub use self::{
    case::{Case, CaseExpectation, CaseRequest},
    content::RequestContent,
    database::DatabaseConfig,
    drill::Drill,
    event::{has_reordered_expectations, list_reordered_expectations},
    expectation::Expectation,
    fields::parse_url_template,
    hooks::BEFORE_COMMIT,
    ids::{Ids, extract_number, generate_id},
    probe::ProbeSource,
    provider::DeliveryRules,
    template::Template,
};
