//! The environment variables that put each command on the virtual clock.

use std::{ffi::OsString, sync::OnceLock};

/// Like the clock's offset, they apply to the whole process.
static VARIABLES: OnceLock<[(&str, OsString); 2]> = OnceLock::new();

pub fn set_clock_variables(variables: [(&'static str, OsString); 2]) {
    VARIABLES.set(variables).expect("a process has one virtual clock");
}

/// Yields nothing unless the virtual clock has started.
pub fn iter_clock_variables() -> impl Iterator<Item = (&'static str, &'static OsString)> {
    VARIABLES.get().into_iter().flatten().map(|(name, value)| (*name, value))
}
