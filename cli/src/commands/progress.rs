//! Shows that a long call to the sender is still running.

use std::{pin::pin, time::Instant};

use hookproof_proto::time;
use tokio::time::timeout;

use crate::output::{self, PROGRESS_INTERVAL};

pub async fn wait_with_progress<T>(call: impl Future<Output = T>) -> T {
    let (mut call, started_at) = (pin!(call), Instant::now());
    loop {
        if let Ok(result) = timeout(PROGRESS_INTERVAL, &mut call).await {
            return result;
        }
        let elapsed = time::format(started_at.elapsed());
        output::print_status(format_args!("the sender is still working, after {elapsed}"));
    }
}
