//! Tests of `hookproof drill` against an in-process receiver. The Python tests in this directory
//! drill the reference receivers and their buggy variants.

mod files;
mod fixture;
mod receiver;
mod reports;
mod schemes;
mod styles;
