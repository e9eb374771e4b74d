use std::process::ExitCode;

use hookproof_runtime::{daemon, flags};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    daemon::main(
        "hookproof-verifier",
        hookproof_verifier::start_verifier(flags::parse("HOOKPROOF_VERIFIER")),
    )
}
