//! Watching restarted components come up, and reading the error from their logs if they do not.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::early_failure::EarlyFailure;
use super::{Executor, unhealthy_fault};
use crate::change::Component;
use crate::host::kubelet;
use crate::host::logs::{self, Attempt};
use crate::host::manifests::Manifests;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::startup::{Progress, Startup};
use crate::plan::dependencies;
use crate::ports::units::Main;
use crate::protocol::run::baseline::ProcessIdentity;
use crate::protocol::run::event::{Culprit, Direction, Fault, Planned};
use crate::protocol::run::state::State;

pub(super) struct StartupWatch<'a> {
    master: &'a Master,
    state: State,
    startups: BTreeMap<Component, Startup>,
    /// The units of those that systemd runs.
    units: BTreeMap<Component, String>,
    early_failure: EarlyFailure,
    pub processes: BTreeMap<Component, ProcessIdentity>,
    /// The components whose new process has been healthy at least once.
    pub serving: Vec<Component>,
}

impl<'a> StartupWatch<'a> {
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
            && state.attempt == 1
            && !state.kubelet_restarted;
        let startup = |component| {
            let alive_is_enough = state.unlocked && !planned.healthy_before.contains(&component);
            let alone = alone
                || planned.services.contains_key(&component)
                    && state.direction == Direction::Forward;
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
            units: planned
                .services
                .iter()
                .map(|(component, it)| (*component, it.unit.clone()))
                .collect(),
            early_failure: EarlyFailure::new(&executor.profile().kubelet),
            processes: BTreeMap::new(),
            serving: Vec::new(),
        }
    }

    pub fn saw_exit(&self) -> bool {
        self.startups.values().any(Startup::has_exited)
    }

    pub async fn poll_if(&mut self, worthwhile: bool) -> Result<(), Fault> {
        if worthwhile && !self.startups.is_empty() {
            self.poll().await?;
        }
        Ok(())
    }

    /// Returns the node's current state, and what each unverified component is waiting for.
    pub async fn poll(&mut self) -> Result<(Node, Vec<String>), Fault> {
        let live = Manifests::live(self.master.env.fs, self.master.profile());
        let mut attempts = Vec::new();
        for &component in self.startups.keys() {
            attempts.push((
                component,
                match self.units.get(&component) {
                    Some(unit) => match self.master.env.units.main(unit).await {
                        Ok(Some(Main::Exited(_) | Main::Killed(_))) => Some(unit.clone()),
                        _ => None,
                    },
                    None => self
                        .newest_attempt(&live, component)
                        .await
                        .map(|it| it.log.to_string_lossy().into()),
                },
            ));
        }
        let (retired, excused_probes) =
            (self.state.old_instances.clone(), self.state.ignored_probes());
        let node = Node { retired, skipped_probes: excused_probes, ..self.master.node().await };
        let (mut waiting, mut statuses) = (Vec::new(), BTreeMap::new());
        for (component, attempt) in attempts {
            let status = node.component_status(component).await;
            let mut upstream_works = true;
            if status.process.as_ref().map(|p| p.identity)
                != self.processes.get(&component).copied()
                || status.process.is_none()
            {
                for needed in dependencies(component)
                    .iter()
                    .filter(|needed| node.components().contains(needed))
                {
                    upstream_works =
                        upstream_works && node.component_status(*needed).await.is_healthy();
                }
            }
            self.processes
                .extend(status.process.as_ref().map(|process| (component, process.identity)));
            if status.check_running_as_intended().is_ok() && !self.serving.contains(&component) {
                self.serving.push(component);
            }
            let Some(startup) = self.startups.get_mut(&component) else { continue };
            match startup.observe(Instant::now(), &status, attempt.as_deref(), upstream_works) {
                Progress::Done => {}
                Progress::Waiting(reason) => waiting.push(format!("{component}: {reason}")),
                Progress::Failed(how) => {
                    let exit_message = match startup.has_exited() {
                        true => self.exit_message(&live, component).await,
                        false => None,
                    };
                    return Err(unhealthy_fault(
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
        self.early_failure.poll(&self.state, &node, &statuses).await?;
        Ok((node, waiting))
    }

    /// The newest log of the pod that this attempt started.
    async fn newest_attempt(&self, live: &Manifests, component: Component) -> Option<Attempt> {
        let (pod, container) = live.find(component)?;
        logs::attempts(self.master.env, pod, container)
            .await
            .into_iter()
            .rfind(|attempt| attempt.has_output && self.is_new(component, attempt))
    }

    fn is_new(&self, component: Component, attempt: &Attempt) -> bool {
        attempt.written >= self.state.written_at
            && !self.state.old_instances.logs.contains(&attempt.log)
            && self.state.outgoing.get(&component) != Some(&attempt.pod)
    }

    async fn exit_message(&self, live: &Manifests, component: Component) -> Option<String> {
        if let Some(unit) = self.units.get(&component) {
            let log = kubelet::log_since(self.master.env.exec, unit, self.state.written_at).await;
            // systemd's own lines name the unit.
            let own = log.lines().filter(|line| !line.contains(unit) && !line.starts_with("Start"));
            let words =
                logs::error_line(&Vec::from_iter(own)).unwrap_or("it logged nothing".into());
            return Some(format!("{words}\nSee `journalctl -u {unit}`."));
        }
        let (pod, container) = live.find(component)?;
        let (exit_message, log) =
            logs::exit_reason(self.master.env, pod, container, self.state.written_at, |attempt| {
                self.is_new(component, attempt)
            })
            .await?;
        Some(format!("{exit_message}\nIts log is {}.", log.display()))
    }

    pub async fn exit_messages(&self) -> Vec<String> {
        let node = self.master.node().await;
        let dead = |component: &&Component| {
            !node.processes.iter().any(|process| process.component == **component)
        };
        let exit_message = async |component: &Component| {
            Some(format!(
                "{component} exited: {}",
                self.exit_message(&node.live_manifests, *component).await?
            ))
        };
        join_all(self.startups.keys().filter(dead).map(exit_message))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    /// The first pod that the kubelet has not started.
    pub fn first_not_started(&self) -> Option<Component> {
        self.startups
            .iter()
            .find(|(component, it)| !it.has_started() && !self.units.contains_key(component))
            .map(|(component, _)| *component)
    }
}
