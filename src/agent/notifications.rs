//! Sends notifications to the systemd journal, as an Event on the Node, and to the operator's
//! `notify` command. Nothing waits for them, so they cannot fail a run.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Agent, hook};
use crate::host::manifests::Manifests;
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::plan::mask::mask;
use crate::ports::Clock;
use crate::protocol::rollout::{Rollout, State};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

/// The apiserver is often down just when there is an Event to post.
const MAX_POST_ATTEMPTS: u32 = 12;

pub struct Notification {
    reason: &'static str,
    warning: bool,
    change: String,
    message: String,
}

impl Notification {
    pub fn normal(reason: &'static str, change: &str, message: &str) -> Self {
        Self { reason, warning: false, change: change.into(), message: mask(message) }
    }

    pub fn warning(reason: &'static str, change: &str, message: &str) -> Self {
        Self { warning: true, ..Self::normal(reason, change, message) }
    }

    /// `None` unless the run touched the master.
    pub fn of_run(run: &Run) -> Option<Self> {
        let (start, state) = (&run.start, &run.state);
        let (reason, what, warning) = match (state.phase, &start.goal) {
            _ if !state.touched => return None,
            // The scheduler sends the notifications for jobs.
            (Phase::Ended(_), Goal::Job { .. }) => return None,
            (Phase::Ended(Outcome::Applied), goal) if goal.applies() => {
                ("ChangeApplied", "was applied", false)
            }
            (Phase::Ended(Outcome::Applied), _) => ("ChangeReverted", "was reverted", false),
            (Phase::Ended(_), _) => ("ChangeRolledBack", "was rolled back", true),
            _ => ("NeedsPerson", "needs a person", true),
        };
        let why =
            state.fault.as_ref().map(|fault| format!(": {}", fault.message)).unwrap_or_default();
        let message = format!("{} {what} (run {}, by {}){why}", run.name(), start.run, start.user);
        Some(Self { warning, ..Self::normal(reason, run.name(), &message) })
    }

    /// `None` unless the rollout has ended, paused or halted.
    pub fn of_rollout(rollout: &Rollout) -> Option<Self> {
        let (reason, warning) = match rollout.state() {
            State::Done => ("RolloutDone", false),
            State::Paused => ("RolloutPaused", false),
            State::Halted => ("RolloutHalted", true),
            State::RolledBack | State::Aborted | State::Abandoned => ("RolloutFailed", true),
            _ => return None,
        };
        let why = rollout.fault.as_ref().map(|fault| format!(": {fault}")).unwrap_or_default();
        let message =
            format!("rollout {} of {} is {}{why}", rollout.id, rollout.title(), rollout.state());
        Some(Self { warning, ..Self::normal(reason, &rollout.change, &message) })
    }

    pub(super) fn send(self, agent: &Agent) {
        match self.warning {
            true => tracing::warn!(reason = self.reason, "{}", self.message),
            false => tracing::info!(reason = self.reason, "{}", self.message),
        }
        if let Ok(master) = agent.master() {
            tokio::task::spawn_local(async move {
                tokio::join!(self.post_event(&master), self.call_hook(&master))
            });
        }
    }

    fn kind(&self) -> &'static str {
        if self.warning { "Warning" } else { "Normal" }
    }

    async fn call_hook(&self, master: &Master) {
        let Some(argv) = &master.settings.agent.notify else { return };
        let input = json!({
            "apiVersion": "quorate/v1",
            "kind": "Notice",
            "node": master.settings.node,
            "at": master.env.now(),
            "type": self.kind(),
            "reason": self.reason,
            "change": self.change,
            "message": self.message,
        });
        if let Err(reason) = hook::call(master.env.exec, argv, &input).await {
            tracing::warn!("cannot notify: {reason}");
        }
    }

    async fn post_event(&self, master: &Master) {
        let event = self.event(
            master.env.clock,
            &Manifests::live(master.env.fs, master.profile()).node_name(master.env),
        );
        for attempt in 1..=MAX_POST_ATTEMPTS {
            let posted = async {
                master
                    .node()
                    .await
                    .api?
                    .create("/api/v1/namespaces/default/events", &event)
                    .await
                    .map_err(|e| e.to_string())
            };
            match posted.await {
                Ok(()) => return,
                Err(reason) if attempt == MAX_POST_ATTEMPTS => {
                    tracing::warn!("cannot post an Event: {reason}")
                }
                Err(_) => tokio::time::sleep(Duration::from_secs(10)).await,
            }
        }
    }

    fn event(&self, clock: &dyn Clock, node: &str) -> Value {
        let (now, message) = (clock.now(), self.message.chars().take(1000).collect::<String>());
        let time = format!("{now:.0}");
        json!({
            "apiVersion": "v1", "kind": "Event",
            "metadata": {"name": format!("{node}.quorate.{:x}", now.as_nanosecond())},
            // `kubectl describe node` expects the node's name as the uid, as the kubelet writes it.
            "involvedObject": {"kind": "Node", "name": node, "uid": node},
            "source": {"component": "quorate", "host": node},
            "type": self.kind(), "reason": self.reason, "message": message,
            "firstTimestamp": time, "lastTimestamp": time, "count": 1,
        })
    }
}
