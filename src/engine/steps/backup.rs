//! The last step before anything is touched: back up the files and record the master's baseline.

use std::collections::{BTreeMap, BTreeSet};

use super::Executor;
use crate::change::Component;
use crate::checks::{Check, preflight};
use crate::journal::reserve::refusal;
use crate::journal::run::Run;
use crate::protocol::run::event::{Cause, Event, Fault, Found, Planned};
use crate::protocol::run::state::Pool;

impl Executor<'_> {
    /// Refuses a run whose baseline cannot be recorded, since it could not be verified later. A
    /// repair, a revert or a certificate renewal only logs a warning.
    pub(super) fn refuse_unprovable(&self, run: &Run, check: Check) -> Result<(), Fault> {
        let start = &run.start;
        if !run.policy().is_routine() {
            self.log.note(&format!("{}: {}", check.summary, check.evidence.join("; ")));
            return Ok(());
        }
        preflight::refusal([&start.options.weigh(check)]).map_or(Ok(()), Err)
    }

    pub(super) async fn back_up(&mut self, run: &mut Run) -> Result<(), Fault> {
        let proposal =
            self.proposal.take().ok_or_else(|| Fault::new(Cause::Error, "there is no plan"))?;
        let (plan, node) = (proposal.plan, self.master.node().await);
        let (mut sound, mut required) = (BTreeSet::new(), plan.restarts.clone());
        let mut failing_probes = BTreeSet::new();
        for component in node.components() {
            let status = node.sight(component).await;
            if status.probes.is_err() {
                let kinds = node.failing_probes(component).await;
                failing_probes.extend(kinds.into_iter().map(|kind| (component, kind)));
            }
            sound.extend(status.sound().is_ok().then_some(component));
            required.extend(status.works().then_some(component));
        }
        let inherited = self.inherited(run)?;
        let earlier = inherited.iter().flat_map(|state| &state.planned);
        required.extend(earlier.flat_map(|planned| &planned.required));

        let (mut clients, mut endpoints, mut etcd_links) = Default::default();
        let stops_apiserver = plan.disrupts.contains(&Component::Apiserver);
        let is_out = inherited.iter().any(|state| state.pool != Pool::In);
        if stops_apiserver {
            clients = self.note_clients(run, &node, &plan).await?;
        }
        if stops_apiserver || is_out {
            endpoints = self.note_endpoints(run, &node).await?;
        }
        let takes_out = is_out || self.master.takes_out(&plan).await;
        let mut planned = Planned::default();
        self.operation.record_baseline(self, run, &node, &mut planned).await?;
        if plan.disrupts.contains(&Component::Etcd) {
            etcd_links = self.note_links(run, &node).await?;
        }
        if self.master.wants_snapshot(&plan) {
            self.snapshot(run, &node, sound.contains(&Component::Etcd)).await?;
        }
        if let Ok(etcd) = &node.etcd {
            self.master.store.remember(etcd.members()).map_err(refusal)?;
        }
        let processes = node.processes.iter().filter(|p| plan.restarts.contains(&p.component));
        let found: BTreeMap<_, _> =
            processes.map(|p| (p.component, Found { process: p.identity, pod: p.pod() })).collect();
        // If the old pod's uid is unknown, only a new process can show that the pod was replaced.
        let without_pod_uid =
            plan.replaces.iter().filter(|c| found.get(c).is_some_and(|f| f.pod.is_none()));
        let renews = plan.renews.iter().chain(without_pod_uid).copied().collect();
        let (files, side) = run.back_up(&plan).map_err(refusal)?;
        let planned = Planned {
            digest: proposal.digest,
            files,
            side,
            stages: plan.stages,
            replaces: plan.replaces,
            renews,
            found,
            expects: plan.expects,
            restarts: plan.restarts,
            disrupts: plan.disrupts,
            sound,
            required,
            clients,
            etcd_links,
            endpoints,
            failing_probes,

            drains: run.start.goal.drains(self.profile())
                || inherited.iter().any(|it| it.cordon.is_some()),
            takes_out,
            footprints: Some(plan.footprints),
            ..planned
        };
        run.record(Event::Planned(planned.into())).map_err(refusal)?;
        run.reserve(self.profile()).map_err(refusal)
    }
}
