//! The interface of `linux`, for a platform on which no clock can be created.

use std::{convert::Infallible, ffi::OsString, time::Duration};

use crate::types::{Activity, ClockError, Unreached};

pub struct ProcessClock(Infallible);

impl ProcessClock {
    pub fn new(_is_ignored: fn(&[u8]) -> bool) -> Result<Self, ClockError> {
        Err(ClockError::Unsupported)
    }

    pub fn list_variables(&self) -> [(&'static str, OsString); 2] {
        match self.0 {}
    }

    pub fn set_offset(&self, _offset: Duration) {}

    pub fn fire_alarms(&self) {}

    pub fn scan_activity(&self, _has_new_input: bool) -> Activity {
        match self.0 {}
    }

    pub fn has_descendants(&self) -> bool {
        false
    }

    pub fn find_unreached_timer(&self) -> Option<Unreached> {
        None
    }

    pub fn find_foreign_server(&self) -> Option<Unreached> {
        None
    }

    pub fn take_foreign_connection(&self) -> Option<Unreached> {
        None
    }

    pub fn check_client(&self, _server_port: u16) -> Option<Result<(), Unreached>> {
        None
    }

    pub fn check_server(&self, _port: u16) -> Result<(), Unreached> {
        match self.0 {}
    }
}
