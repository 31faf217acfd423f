//! Watching restarted components come up, and reading the error from their logs if they do not.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::early_failure::EarlyFailure;
use super::{Executor, broke};
use crate::change::Component;
use crate::host::logs::{self, Attempt};
use crate::host::manifests::Manifests;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::startup::{Progress, Startup};
use crate::plan::upstream;
use crate::protocol::run::baseline::Identity;
use crate::protocol::run::event::{Culprit, Fault, Planned};
use crate::protocol::run::state::State;

pub(super) struct Watch<'a> {
    master: &'a Master,
    state: State,
    startups: BTreeMap<Component, Startup>,
    early_failure: EarlyFailure,
    pub processes: BTreeMap<Component, Identity>,
    /// The components whose new process has been healthy at least once.
    pub serving: Vec<Component>,
}

impl<'a> Watch<'a> {
    pub fn new(
        executor: &Executor<'a>,
        run: &Run,
        planned: &Planned,
        components: impl Iterator<Item = Component>,
    ) -> Self {
        let state = run.state.clone();
        // One exit is tolerated, unless the kubelet has just replaced a single component. A kubelet
        // that has itself just restarted may start the new pod while the old one still has the
        // port.
        let alone = executor.profile().restart.is_none()
            && planned.restarts.len() == 1
            && state.go == 1
            && !state.kubelet_restarted;
        let startup = |component| {
            let alive_is_enough = state.unlocked && !planned.sound.contains(&component);
            (
                component,
                Startup::new(executor.timeouts().settle, usize::from(!alone), alive_is_enough),
            )
        };
        let startups = components.map(startup).collect();
        Self {
            master: executor.master,
            state,
            startups,
            early_failure: EarlyFailure::new(&executor.profile().kubelet),
            processes: BTreeMap::new(),
            serving: Vec::new(),
        }
    }

    pub fn saw_exit(&self) -> bool {
        self.startups.values().any(Startup::has_exited)
    }

    pub async fn look_if(&mut self, worthwhile: bool) -> Result<(), Fault> {
        if worthwhile && !self.startups.is_empty() {
            self.look().await?;
        }
        Ok(())
    }

    /// Returns the node's current state, and what each unverified component is waiting for.
    pub async fn look(&mut self) -> Result<(Node, Vec<String>), Fault> {
        let live = Manifests::live(self.master.env.fs, self.master.profile());
        let mut attempts = Vec::new();
        for &component in self.startups.keys() {
            attempts.push((component, self.attempt(&live, component).await));
        }
        let (retired, excused_probes) = (self.state.retired.clone(), self.state.excused_probes());
        let node = Node { retired, excused_probes, ..self.master.node().await };
        let (mut waiting, mut statuses) = (Vec::new(), BTreeMap::new());
        for (component, attempt) in attempts {
            let status = node.sight(component).await;
            let mut upstream_works = true;
            if status.process.as_ref().map(|p| p.identity)
                != self.processes.get(&component).copied()
                || status.process.is_none()
            {
                for needed in
                    upstream(component).iter().filter(|needed| node.components().contains(needed))
                {
                    upstream_works = upstream_works && node.sight(*needed).await.works();
                }
            }
            self.processes
                .extend(status.process.as_ref().map(|process| (component, process.identity)));
            if status.sound().is_ok() && !self.serving.contains(&component) {
                self.serving.push(component);
            }
            let log = attempt.as_ref().map(|attempt| attempt.log.to_string_lossy());
            let Some(startup) = self.startups.get_mut(&component) else { continue };
            match startup.observe(Instant::now(), &status, log.as_deref(), upstream_works) {
                Progress::Done => {}
                Progress::Waiting(reason) => waiting.push(format!("{component}: {reason}")),
                Progress::Failed(how) => {
                    let exit_message = match startup.has_exited() {
                        true => self.last_words(&live, component).await,
                        false => None,
                    };
                    return Err(broke(
                        [format!("{component} {how}")]
                            .into_iter()
                            .chain(exit_message)
                            .collect::<Vec<_>>()
                            .join(": "),
                    )
                    .blaming(Culprit::Process(component)));
                }
            }
            statuses.insert(component, status);
        }
        self.early_failure.look(&self.state, &node, &statuses).await?;
        Ok((node, waiting))
    }

    /// The newest log of the pod that this attempt started.
    async fn attempt(&self, live: &Manifests, component: Component) -> Option<Attempt> {
        let (pod, container) = live.find(component)?;
        logs::attempts(self.master.env, pod, container)
            .await
            .into_iter()
            .rfind(|attempt| attempt.spoke && self.is_new(component, attempt))
    }

    fn is_new(&self, component: Component, attempt: &Attempt) -> bool {
        attempt.written >= self.state.written_at
            && !self.state.retired.logs.contains(&attempt.log)
            && self.state.outgoing.get(&component) != Some(&attempt.pod)
    }

    async fn last_words(&self, live: &Manifests, component: Component) -> Option<String> {
        let (pod, container) = live.find(component)?;
        let (exit_message, log) =
            logs::why_it_ended(self.master.env, pod, container, self.state.written_at, |attempt| {
                self.is_new(component, attempt)
            })
            .await?;
        Some(format!("{exit_message}\nIts log is {}.", log.display()))
    }

    pub async fn last_words_of_the_dead(&self) -> Vec<String> {
        let node = self.master.node().await;
        let dead = |component: &&Component| {
            !node.processes.iter().any(|process| process.component == **component)
        };
        let exit_message = async |component: &Component| {
            Some(format!("{component} exited: {}", self.last_words(&node.live, *component).await?))
        };
        join_all(self.startups.keys().filter(dead).map(exit_message))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn not_begun(&self) -> Option<Component> {
        self.startups
            .iter()
            .find(|(_, startup)| !startup.has_begun())
            .map(|(component, _)| *component)
    }
}
