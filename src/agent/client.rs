//! A command's end of the agent's socket.

use std::path::Path;
use std::time::Duration;

use tokio::sync::watch::Receiver;

use super::progress_buffer::Line;
use super::socket::{self, Channel, Request};
use crate::engine::progress_log::Reporter;
use crate::operations::request::{Ending, ExecutionRequest, RunError};
use crate::ports::Network;

pub struct Client(Channel);

/// The result of following a run.
pub enum Heard {
    Nothing,
    /// The agent exited in the middle of the run.
    Silence,
    Result(Result<Ending, RunError>),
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

    pub async fn order(
        self,
        config_dir: &Path,
        request: ExecutionRequest,
        reporter: &dyn Reporter,
        cancelled: Receiver<bool>,
    ) -> Heard {
        let config_dir = std::path::absolute(config_dir).unwrap_or_else(|_| config_dir.into());
        self.ask(Request::Execute { config_dir, order: request.into() }, reporter, cancelled).await
    }

    pub async fn follow(self, reporter: &dyn Reporter) -> Heard {
        self.ask(Request::Follow, reporter, super::never_cancelled()).await
    }

    async fn ask(
        mut self,
        request: Request,
        reporter: &dyn Reporter,
        mut cancelled: Receiver<bool>,
    ) -> Heard {
        let (mut result_so_far, mut cancel_sent) = (Heard::Nothing, false);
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
                Some(Line::Opened) => result_so_far = Heard::Silence,
                Some(Line::Begin(label)) => reporter.begin(&label),
                Some(Line::Detail(text)) => reporter.detail(&text),
                Some(Line::Note(text)) => reporter.note(&text),
                Some(Line::End(failure)) => reporter.end(failure.as_deref()),
                Some(Line::Finished(result)) => return Heard::Result(result),
            }
        }
    }
}
