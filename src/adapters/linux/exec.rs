//! Child processes, and tokio's threads for blocking work.

use std::io;
use std::process::{Command, Output, Stdio};

use async_trait::async_trait;
use tokio::io::AsyncWriteExt;

use super::Linux;
use crate::ports::Exec;

#[async_trait(?Send)]
impl Exec for Linux {
    async fn run(&self, command: Command, input: &[u8]) -> io::Result<Output> {
        let mut command = tokio::process::Command::from(command);
        command.env_remove("NOTIFY_SOCKET").process_group(0).kill_on_drop(true);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            let _ = stdin.write_all(input).await;
        }
        child.wait_with_output().await
    }

    async fn run_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        let ended = tokio::task::spawn_blocking(work).await;
        ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}
