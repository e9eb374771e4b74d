//! Starts the test runs of a check, and combines their results.

use std::rc::Rc;

use futures_util::future::join_all;

use super::object::TestRun;
use crate::drill::{context::CheckContext, error::CheckError};

impl CheckContext<'_> {
    /// Creates an object for a caller that attaches the steps to its findings itself.
    pub async fn create_test_run(&self) -> Result<TestRun<'_>, CheckError> {
        TestRun::create_object(self, Rc::default(), "").await
    }

    /// Runs `test` on a new object. A finding is returned with the steps that led to it.
    pub async fn run_test<T>(
        &self,
        test: impl AsyncFnOnce(&TestRun<'_>) -> Result<T, CheckError>,
    ) -> Result<T, CheckError> {
        let test_run = self.create_test_run().await?;
        let result = test(&test_run).await.map_err(|error| test_run.attach_steps(error));
        // A handler that stays paused would block every later check.
        let _ = test_run.release_breakpoint().await;
        result
    }

    /// Runs `test` on a new object for each of `parameters`, and returns the most relevant error.
    /// An exclusive check stops at its first failure or infrastructure error.
    pub async fn run_tests<P>(
        &self,
        parameters: impl IntoIterator<Item = P>,
        test: impl AsyncFn(&TestRun<'_>, P) -> Result<(), CheckError>,
    ) -> Result<(), CheckError> {
        let test_runs = parameters
            .into_iter()
            .map(|parameter| self.run_test(async |test_run| test(test_run, parameter).await));
        let mut results = Vec::new();
        if self.is_exclusive() {
            for test_run in test_runs {
                let result = test_run.await;
                let is_fatal =
                    matches!(result, Err(CheckError::Failed(_) | CheckError::Infrastructure(_)));
                results.push(result);
                if is_fatal {
                    break;
                }
            }
        } else {
            results = join_all(test_runs).await;
        }
        for result in &results {
            if let Err(CheckError::Failed(finding)) = result {
                self.failures.borrow_mut().push((**finding).clone());
            }
        }
        match CheckError::select_most_relevant(results.into_iter().filter_map(Result::err)) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}
