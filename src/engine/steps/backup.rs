//! The last step before anything is touched: back up the files and record the master's baseline.

use std::collections::{BTreeMap, BTreeSet};

use super::Executor;
use crate::change::{Component, Guard};
use crate::checks::{Check, preflight};
use crate::journal::reserve::refuse_if_disk_full;
use crate::journal::run::Run;
use crate::protocol::run::event::{Cause, Event, Fault, OriginalProcess, Planned};
use crate::protocol::run::state::BalancerState;

impl Executor<'_> {
    /// Refuses a run whose baseline cannot be recorded, since it could not be verified later. A
    /// repair, a revert or a certificate renewal only logs a warning.
    pub(super) fn refuse_unverifiable(&self, run: &Run, check: Check) -> Result<(), Fault> {
        let start = &run.start;
        if !run.policy().is_routine() {
            self.log.note(&format!("{}: {}", check.summary, check.evidence.join("; ")));
            return Ok(());
        }
        preflight::refusal([&start.options.apply_accepted_guards(check)]).map_or(Ok(()), Err)
    }

    pub(super) async fn back_up(&mut self, run: &mut Run) -> Result<(), Fault> {
        let proposal =
            self.proposal.take().ok_or_else(|| Fault::new(Cause::Error, "there is no plan"))?;
        let (plan, node) = (proposal.plan, self.master.node().await);
        let (mut sound, mut required) = (BTreeSet::new(), plan.restarts.clone());
        required.remove(&Component::Kubelet);
        let mut failing_probes = BTreeSet::new();
        for component in node.components() {
            let status = node.component_status(component).await;
            if status.probes.is_err() {
                let kinds = node.failing_probes(component).await;
                failing_probes.extend(kinds.into_iter().map(|kind| (component, kind)));
            }
            sound.extend(status.check_running_as_intended().is_ok().then_some(component));
            required.extend(status.is_healthy().then_some(component));
        }
        let inherited = self.inherited_states(run)?;
        let earlier = inherited.iter().flat_map(|state| &state.planned);
        required.extend(earlier.flat_map(|planned| &planned.required));

        let (mut clients, mut endpoints, mut etcd_links) = Default::default();
        let stops_apiserver = plan.disrupts.contains(&Component::Apiserver);
        let is_out = inherited.iter().any(|state| state.balancer != BalancerState::In);
        if stops_apiserver || !plan.reloads.is_empty() {
            clients = self.baseline_clients(run, &node, &plan).await?;
        }
        if stops_apiserver || is_out {
            endpoints = self.baseline_endpoints(run, &node).await?;
        }
        let takes_out = is_out || self.master.takes_out(&plan).await;
        let mut planned = Planned::default();
        self.operation.record_baseline(self, run, &node, &mut planned).await?;
        let restarts_kubelet = plan.restarts.contains(&Component::Kubelet);
        if restarts_kubelet {
            let own = node.find_own_node().await.or_else(|reason| {
                let summary = "the Node cannot be read, so the kubelet's restart cannot be proven";
                let check = Check::guard(Guard::Clients, summary).evidence([reason]);
                self.refuse_unverifiable(run, check).map(|()| None)
            })?;
            planned.node_ready = own.is_some_and(|it| it.not_ready_reason.is_none());
            planned.kubelet_answered = node.kubelet_config().await.is_ok();
        }
        if plan.disrupts.contains(&Component::Etcd) {
            etcd_links = self.baseline_etcd_links(run, &node).await?;
        }
        if self.master.wants_snapshot(&plan) {
            self.snapshot(run, &node, sound.contains(&Component::Etcd)).await?;
        }
        if let Ok(etcd) = &node.etcd {
            self.master.store.cache_members(etcd.members()).map_err(refuse_if_disk_full)?;
        }
        // A restart of the kubelet must leave every other process as it is.
        let processes = node
            .processes
            .iter()
            .filter(|p| restarts_kubelet || plan.restarts.contains(&p.component));
        let found: BTreeMap<_, _> = processes
            .map(|p| (p.component, OriginalProcess { process: p.identity, pod: p.pod_uid() }))
            .collect();
        // If the old pod's uid is unknown, only a new process can show that the pod was replaced.
        let without_pod_uid =
            plan.pod_replacements.iter().filter(|c| found.get(c).is_some_and(|f| f.pod.is_none()));
        let renews = plan.forced_restarts.iter().chain(without_pod_uid).copied().collect();
        let (files, side) = run.back_up(&plan).map_err(refuse_if_disk_full)?;
        let drains = run.start.goal.drains(&plan) || inherited.iter().any(|it| it.cordon.is_some());
        let planned = Planned {
            digest: proposal.digest,
            files,
            side_files: side,
            stages: plan.stages,
            pod_replacements: plan.pod_replacements,
            forced_restarts: renews,
            original_processes: found,
            expects: plan.expects,
            restarts: plan.restarts,
            disrupts: plan.disrupts,
            healthy_before: sound,
            required,
            clients,
            etcd_peer_connections: etcd_links,
            endpoints,
            failing_probes,
            services: plan.services,
            reloads: plan.reloads,
            permissions: plan.permissions,
            drains,
            leaves_balancer: takes_out,
            footprints: Some(plan.footprints),
            ..planned
        };
        run.record(Event::Planned(planned.into())).map_err(refuse_if_disk_full)?;
        run.reserve(self.profile()).map_err(refuse_if_disk_full)
    }
}
