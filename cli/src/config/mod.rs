//! Parses settings from files and flags. A setting that has both forms is in one module.

pub mod contract;
pub mod file;
pub mod filter;
pub mod policy;
pub mod process;
pub mod request;
pub mod signing;
mod source;
pub mod step;
mod table;
#[cfg(test)]
mod tests;
mod value;
pub mod variables;
