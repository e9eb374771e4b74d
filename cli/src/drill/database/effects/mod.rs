//! Finds and reads the rows that are an object's effects. Only `reader` performs I/O.

pub mod catalog;
pub mod classify;
pub mod expectations;
pub mod links;
pub mod model;
pub mod normalize;
pub mod queries;
pub mod reader;
