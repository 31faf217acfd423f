//! Verdicts on what was observed. A new check gets an id in `id`, and goes into `preflight` if it
//! guards a run, into `health` if `quorate health` shows it, or into `doctor` if a fix is known.

pub mod doctor;
pub mod health;
mod id;
pub mod journals;
pub mod preflight;
pub mod quorum;
pub mod similar_setting;
pub mod snapshot_space;

pub use id::CheckId;
use serde::Serialize;

use crate::change::Guard;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Warn,
    /// Waited on, then refused.
    Unknown,
    Fail,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Check {
    #[serde(rename = "name")]
    pub id: CheckId,
    pub verdict: Verdict,
    pub summary: String,
    pub evidence: Vec<String>,
    /// What the operator can do about it.
    pub next: Option<String>,
    /// The name to pass to `--accept`, if the check can be overridden.
    #[serde(skip)]
    pub guard: Option<Guard>,
}

impl Check {
    pub fn new(id: impl Into<CheckId>, verdict: Verdict, summary: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            verdict,
            summary: summary.into(),
            evidence: vec![],
            next: None,
            guard: None,
        }
    }

    /// A refusal that the operator can accept by name.
    pub fn guard(guard: Guard, summary: impl Into<String>) -> Self {
        Self { guard: Some(guard), ..Self::new(guard, Verdict::Fail, summary) }
    }

    pub fn evidence(self, evidence: impl IntoIterator<Item = String>) -> Self {
        Self { evidence: evidence.into_iter().collect(), ..self }
    }

    pub fn next(self, next: impl Into<String>) -> Self {
        Self { next: Some(next.into()), ..self }
    }

    pub fn blocks(&self) -> bool {
        matches!(self.verdict, Verdict::Unknown | Verdict::Fail)
    }
}
