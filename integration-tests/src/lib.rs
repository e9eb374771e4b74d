//! Fixtures that run the real binaries for tests and benchmarks.

mod binaries;
mod certificate;
mod latency_proxy;
pub mod load_generator;
mod name_server;
mod network;
pub mod postgres;
mod process;
mod receiver;
pub mod sender;
pub mod shell;
mod signing;
pub mod sink;
pub mod store_fixture;
mod timing;

pub use binaries::{
    build_command, build_example, build_sender_command, build_verifier_command, get_binary_path,
    set_binary_directory, wrap_in_shell,
};
pub use certificate::Certificate;
pub use latency_proxy::LatencyProxy;
pub use name_server::NameServer;
pub use network::{ReservedPort, find_free_port};
pub use process::{Process, send_signal};
pub use receiver::{Receiver, RecordedRequest, build_response, start_raw_receiver};
pub use signing::{SECRET, build_signing, has_valid_signature};
pub use timing::{TEST_TIMEOUT, from_millis, wait_until, with_timeout};

// Depending on proptest gives `cargo build` the features that `cargo test` enables, so that each
// crate is compiled only once.
use proptest as _;
