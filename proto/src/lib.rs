//! The contract between Hookproof's parts, with no I/O: the gRPC API, retry
//! windows, Retry-After and signature schemes.

mod codec;
pub mod describe;
pub mod error;
mod finding;
pub mod form;
pub mod headers;
pub mod limits;
pub mod masking;
pub mod policy;
pub mod preset;
mod reflection;
pub mod retry_after;
pub mod retry_on;
pub mod signing;
pub mod text;
pub mod time;
pub mod v1;

pub use error::ValidationError;
pub use finding::FindingRule;
pub use policy::Policy;
pub use reflection::{DESCRIPTORS, get_descriptor, to_json};
pub use signing::Signer;
