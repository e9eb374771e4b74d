//! How each provider delivers, as data. Its signature and event id are in `hookproof_proto`.

mod samples;
mod table;

pub use self::{
    samples::render_template,
    table::{Profile, Redelivery, find_profile},
};
