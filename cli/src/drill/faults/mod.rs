//! The forms of four checks that inject a fault at each SQL statement and outbound call.

mod injection;
mod kill;
mod lost_connection;
mod pause;

pub use self::{
    kill::kill_at_each_point,
    lost_connection::cut_at_each_point,
    pause::{race_copy_at_each_point, race_event_at_each_point},
};
