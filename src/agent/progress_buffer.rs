//! A run's progress, kept so that any number of commands can follow it from its start.

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::engine::progress_log::Reporter;
use crate::operations::request::{ExecutionResult, RunError};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Line {
    /// The run has taken the local lock and started.
    Opened,
    Begin(String),
    Detail(String),
    Note(String),
    End(Option<String>),
    Finished(Result<ExecutionResult, RunError>),
}

#[derive(Default)]
pub struct ProgressBuffer(watch::Sender<Vec<Line>>);

impl ProgressBuffer {
    fn push(&self, line: Line) {
        self.0.send_modify(|lines| lines.push(line));
    }

    pub fn open(&self) {
        self.push(Line::Opened);
    }

    pub fn finish(&self, result: Result<ExecutionResult, RunError>) {
        self.push(Line::Finished(result));
    }

    pub fn is_running(&self) -> bool {
        !matches!(self.0.borrow().last(), None | Some(Line::Finished(_)))
    }

    pub fn current_step(&self) -> Option<String> {
        let label =
            |line: &Line| if let Line::Begin(label) = line { Some(label.clone()) } else { None };
        self.0.borrow().iter().rev().find_map(label).filter(|_| self.is_running())
    }

    /// Waits until the line exists.
    pub async fn line(&self, index: usize) -> Option<Line> {
        self.0
            .subscribe()
            .wait_for(|lines| lines.len() > index)
            .await
            .ok()
            .map(|lines| lines[index].clone())
    }
}

impl Reporter for ProgressBuffer {
    fn begin(&self, label: &str) {
        self.push(Line::Begin(label.into()));
    }

    fn detail(&self, text: &str) {
        self.push(Line::Detail(text.into()));
    }

    fn note(&self, text: &str) {
        self.push(Line::Note(text.into()));
    }

    fn end(&self, failure: Option<&str>) {
        self.push(Line::End(failure.map(Into::into)));
    }
}
