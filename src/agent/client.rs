//! A command's end of the agent's socket.

use std::path::Path;
use std::time::Duration;

use tokio::sync::watch::Receiver;

use super::progress_buffer::Line;
use super::socket::{self, Channel, Request};
use crate::engine::progress_log::Reporter;
use crate::operations::request::{ExecutionRequest, ExecutionResult, RunError};
use crate::ports::Network;

pub struct Client(Channel);

/// The result of following a run.
pub enum FollowResult {
    NoRun,
    /// The agent exited in the middle of the run.
    Disconnected,
    Finished(Result<ExecutionResult, RunError>),
}

impl Client {
    /// `None` unless an agent of this version answers.
    pub async fn connect(net: &dyn Network) -> Option<Self> {
        let greet = async {
            let mut channel = Channel::new(net.connect_unix(socket::PATH.as_ref()).await.ok()?);
            (channel.next::<String>().await? == socket::VERSION).then_some(Self(channel))
        };
        tokio::time::timeout(Duration::from_secs(5), greet).await.ok()?
    }

    pub async fn execute(
        self,
        config_dir: &Path,
        request: ExecutionRequest,
        reporter: &dyn Reporter,
        cancelled: Receiver<bool>,
    ) -> FollowResult {
        let config_dir = std::path::absolute(config_dir).unwrap_or_else(|_| config_dir.into());
        self.send_and_follow(
            Request::Execute { config_dir, order: request.into() },
            reporter,
            cancelled,
        )
        .await
    }

    pub async fn follow(self, reporter: &dyn Reporter) -> FollowResult {
        self.send_and_follow(Request::Follow, reporter, super::never_cancelled()).await
    }

    async fn send_and_follow(
        mut self,
        request: Request,
        reporter: &dyn Reporter,
        mut cancelled: Receiver<bool>,
    ) -> FollowResult {
        let (mut result_so_far, mut cancel_sent) = (FollowResult::NoRun, false);
        if self.0.send(&request).await.is_none() {
            return result_so_far;
        }
        loop {
            let line = tokio::select! {
                biased;
                line = self.0.next() => line,
                true = async { cancelled.wait_for(|cancelled| *cancelled).await.is_ok() }, if !cancel_sent => {
                    cancel_sent = true;
                    let _ = self.0.send(&Request::Cancel).await;
                    continue;
                }
            };
            match line {
                None => return result_so_far,
                Some(Line::Opened) => result_so_far = FollowResult::Disconnected,
                Some(Line::Begin(label)) => reporter.begin(&label),
                Some(Line::Detail(text)) => reporter.detail(&text),
                Some(Line::Note(text)) => reporter.note(&text),
                Some(Line::End(failure)) => reporter.end(failure.as_deref()),
                Some(Line::Finished(result)) => return FollowResult::Finished(result),
            }
        }
    }
}
