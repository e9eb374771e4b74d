//! The state that the gRPC services share.

use std::{path::PathBuf, sync::Arc};

use hookproof_runtime::response_budget::ResponseBudget;
use tokio_util::sync::CancellationToken;

use crate::{config::Limits, engine::Engine, telemetry::Tracer, transport::Transport};

pub struct Service {
    pub engine: Engine,
    pub transport: Arc<Transport>,
    pub tracer: Tracer,
    pub limits: Limits,
    pub response_budget: ResponseBudget,
    /// Separate, so that subscribers that stop reading block no call.
    pub watch_budget: ResponseBudget,
    /// `None` if the store is PostgreSQL, which has its own backup tools.
    pub backup_dir: Option<PathBuf>,
    pub shutdown: CancellationToken,
}
