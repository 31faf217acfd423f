//! Running a program, or a long computation, without holding up the one thread.

use std::io;
use std::process::{Command, Output};

use async_trait::async_trait;

#[async_trait(?Send)]
pub trait Exec: Send + Sync {
    /// The program need not read `input`, and is killed if the future is dropped. It has a process
    /// group of its own, so that the operator's Ctrl-C does not pass for its answer.
    async fn run(&self, command: Command, input: &[u8]) -> io::Result<Output>;
    async fn run_blocking(&self, work: Box<dyn FnOnce() + Send>);
}

impl dyn Exec + '_ {
    /// For work that takes seconds, during which there are leases to renew and metrics to serve.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (sender, result) = std::sync::mpsc::channel();
        self.run_blocking(Box::new(move || _ = sender.send(work()))).await;
        result.try_recv().expect("the work has ended")
    }
}
