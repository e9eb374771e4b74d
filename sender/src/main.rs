use std::process::ExitCode;

use hookproof_runtime::{daemon, flags};
use hookproof_sender::Config;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NAME: &str = "hookproof-sender";

fn main() -> ExitCode {
    // The allocator requests 2 MiB huge pages, which would quadruple an idle sender's memory.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let config: Config = flags::parse("HOOKPROOF_SENDER");
    match &config.task {
        Some(task) => daemon::report_exit(
            NAME,
            hookproof_sender::run_task(task, &config).map(|message| eprintln!("{message}")),
        ),
        None => daemon::main(NAME, hookproof_sender::start_sender(config)),
    }
}
