//! A real sender for a test, on sled or, if `TEST_DATABASE_URL` is set, on PostgreSQL.

mod encryption;
mod fixture;
mod health;
mod messages;
mod storage;
mod stream;

pub use encryption::{KeyFiles, MARKED_PARTS, Markers};
pub use fixture::SenderFixture;
pub use health::METRICS_FLAG;
pub use messages::*;
pub use storage::{Storage, copy_files};
pub use stream::DeliveryStream;
