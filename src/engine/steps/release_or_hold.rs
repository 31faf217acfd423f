//! The end of a run: releasing the lock and publishing the result, or keeping the lock.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::{Instant, sleep, timeout};

use super::locking::OPTIONAL_ETCD_TIMEOUT;
use super::{Executor, POLL_INTERVAL, working_components};
use crate::change::{Component, Edit};
use crate::cluster::Error;
use crate::cluster::state_store::StateStore;
use crate::journal::run::Run;
use crate::observe::peers::{Adoption, PeerSurvey};
use crate::observe::{leader, masters};
use crate::plan::mask::mask;
use crate::plan::{ConditionContext, Resolved, template_flags};
use crate::protocol::lock::{LockClaim, ReleaseRecord};
use crate::protocol::records::{ClusterState, Failure, HealthProof, Override, Write};
use crate::protocol::run::event::{Cause, Culprit, Direction, Event, Fault, Step};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::CommandPhase;
use crate::{list, manifest};

/// A leader that the change seems to have killed.
pub(super) struct LostLeader {
    component: Component,
    /// The lease's holder identity. It was matched only by host name, which masters may share, so
    /// the suspicion is dropped if it still leads later.
    suspect: Option<String>,
}

impl Executor<'_> {
    /// Called as soon as the run fails, while a dead leader's name is still on the lease.
    pub(super) async fn detect_lost_leader(&mut self, run: &Run, fault: &Fault) {
        if run.state.direction == Direction::Undo || fault.cause != Cause::Unhealthy {
            return;
        }
        let (master, written_at) = (self.master, run.state.written_at);
        let find_lost_leader = async |component| {
            let (node, now) = (master.node().await, self.master.env.now());
            let lease = node.lease(component).await?.ok()??;
            let won_since = |since| {
                leader::was_acquired_by(&lease, &self.master.env.processes.hostname(), since)
            };
            let mut own = node.processes.iter().filter(|process| process.component == component);
            let died = won_since(written_at) && !own.any(|process| won_since(now - process.age));
            died.then_some(LostLeader { component, suspect: Some(lease.holder_identity) })
        };
        self.lost_leader = match fault.culprit {
            Some(Culprit::Leader(component)) => Some(LostLeader { component, suspect: None }),
            Some(Culprit::Process(component)) => {
                timeout(POLL_INTERVAL * 4, find_lost_leader(component)).await.ok().flatten()
            }
            None => None,
        };
    }

    async fn killed_leader(&self) -> Option<Component> {
        let LostLeader { component, suspect } = self.lost_leader.as_ref()?;
        let lease = self.master.node().await.lease(*component).await.and_then(|l| l.ok()?);
        let still_leads = lease.is_some_and(|lease| Some(lease.holder_identity) == *suspect);
        (!still_leads).then_some(*component)
    }
    pub(super) async fn hold(&mut self, run: &mut Run) -> Result<(), Fault> {
        let held = self.keep_agents_stopped(run).await;
        let mark = async {
            let (claim, state_store) = (self.claim(run).await, self.master.state_store().await?);
            let release_record = self.release_record(run, &claim, &state_store).await;
            let give_up = |cluster_state: &ClusterState| {
                (
                    claim.hold_for_person(cluster_state, Step::Hold.name(), &release_record),
                    claim.holder(cluster_state).is_some(),
                )
            };
            state_store.update(give_up).await
        };
        match timeout(OPTIONAL_ETCD_TIMEOUT * 3, mark).await {
            Ok(Ok(true)) => {}
            Ok(Ok(false)) => run.record(Event::LockLost)?,
            _ => self.log.note("could not record the failure in etcd; the lock stays as it was"),
        }
        self.withdraw_presence().await;
        held
    }

    pub(super) async fn release(&mut self, run: &mut Run) -> Result<(), Fault> {
        self.clear_commands(run).await;
        let inherited = run.state.touched && !run.start.inherits.is_empty();
        let must_release = inherited || (self.may_hold_lock && !run.state.unlocked);
        let began = Instant::now();
        let released = loop {
            match self.try_release(run).await {
                Err(fault) if must_release && began.elapsed() < self.timeouts().cluster => {
                    self.log.detail(&fault.message)
                }
                Err(fault) if must_release => break Err(fault),
                _ => break Ok(()),
            }
            sleep(POLL_INTERVAL * 4).await;
        };
        self.withdraw_presence().await;
        released
    }

    async fn try_release(&mut self, run: &Run) -> Result<(), Fault> {
        let (mut claim, state_store) = (self.claim(run).await, self.master.state_store().await?);
        let (release_record, cluster_state) =
            (self.release_record(run, &claim, &state_store).await, state_store.read().await?);
        // Hours and a reboot may lie between the last verification and a resumed release.
        if let (Some(proof), Some(planned)) = (&release_record.proof, &run.state.planned)
            && run.state.disrupted
            && claim.holder(&cluster_state).is_some()
            && !planned.required.is_subset(&proof.healthy)
        {
            let unhealthy = list(planned.required.difference(&proof.healthy));
            return Err(Fault::refusal(format!(
                "the lock is kept, since these are not working here: {unhealthy}"
            )));
        }
        if run.state.touched && run.state.direction == Direction::Forward {
            self.lacking = self.lacking(run, &state_store, &cluster_state).await;
        }
        // A takeover that touched nothing leaves the old run its lock or its forced-release marker.
        let leaves_old_run = !run.state.touched && !std::mem::take(&mut claim.inherits).is_empty();
        let release = async |deletes_only: bool| {
            let wanted = |write: &Write| match write {
                Write::ClearDown { .. } => !leaves_old_run,
                Write::Unlock => true,
                _ => !deletes_only,
            };
            let writes = |cluster_state: &_| {
                claim.release(cluster_state, &release_record).into_iter().filter(wanted).collect()
            };
            state_store.update(|cluster_state| (writes(cluster_state), ())).await
        };
        match release(false).await {
            // Keeping the lock would block the change that raises the quota.
            Err(Error::NoSpace) => {
                release(true).await?;
                self.log
                    .note("etcd is full, so the other masters were not told how this run ended");
                Ok(())
            }
            other => Ok(other?),
        }
    }

    /// The other masters that are not known to have the change. It is called under the lock, so
    /// that exactly one of several runs finds that it is the last.
    async fn lacking(
        &self,
        run: &Run,
        state_store: &StateStore,
        cluster_state: &ClusterState,
    ) -> Option<Vec<String>> {
        run.start.goal.set().filter(|set| run.start.goal.applies() && !set.only_syncs())?;
        let peers = self.adoption(run, state_store, cluster_state).await?.into_iter();
        Some(peers.filter(|(_, it)| *it != Adoption::Has).map(|(name, _)| name).collect())
    }

    /// Whether each other master runs with the run's changes.
    pub(super) async fn adoption(
        &self,
        run: &Run,
        state_store: &StateStore,
        cluster_state: &ClusterState,
    ) -> Option<Vec<(String, Adoption)>> {
        let (set, node) = (run.start.goal.set()?, self.master.node().await);
        let peers = masters::find(&node).await.ok()?.peers;
        let keyed_hash = state_store.key.keyed_hash(&run.start.goal.identity());
        let survey = PeerSurvey::new(&node, cluster_state, &peers);
        Some(survey.adoption(set, &keyed_hash, self.profile()).await)
    }

    async fn release_record(
        &self,
        run: &Run,
        claim: &LockClaim,
        state_store: &StateStore,
    ) -> ReleaseRecord {
        if !run.state.touched {
            return ReleaseRecord::default();
        }
        let (who, at) = (claim.who.clone(), self.master.env.now());
        let change = state_store.key.keyed_hash(&run.start.goal.identity());
        // A job's command may fail harmlessly. Only the verification afterwards shows whether it
        // did damage.
        let harm =
            run.state.cleanup_fault.as_ref().filter(|fault| {
                fault.is_shared() && run.state.command_phase != CommandPhase::NotBegun
            });
        let verdict = match (harm.or(run.state.fault.as_ref()), run.state.direction) {
            (Some(fault), _) if fault.is_shared() => {
                let (reason, kills_leader) = (mask(&fault.message), self.killed_leader().await);
                Some((change, Some(Failure { who: who.clone(), reason, at, kills_leader })))
            }
            (_, Direction::Forward) => Some((change, None)),
            (_, Direction::Undo) => None,
        };
        let reason = run.start.options.break_glass.clone().filter(|_| run.state.unlocked);
        let broke_glass = reason.map(|reason| Override {
            action: "break-glass".into(),
            subject: Some(who.clone()),
            by: run.start.user.clone(),
            reason,
            at: run.start.at,
        });
        let (healthy, changes) =
            (working_components(self.master).await, self.changes_in_effect(state_store).await);
        let proof = HealthProof { node: who.node, address: who.address, at, healthy, changes };
        ReleaseRecord { proof: Some(proof), verdict, broke_glass }
    }

    /// Judged from the processes, since a later change or an upgrade may have undone any of them.
    async fn changes_in_effect(&self, state_store: &StateStore) -> BTreeSet<String> {
        let (node, runs) =
            (self.master.node().await, self.master.store.changes().unwrap_or_default());
        let shows = |edit: &Edit| {
            let Some((pod, _)) = node.live_manifests.find(edit.component) else {
                return edit.if_present;
            };
            let mut own =
                node.processes.iter().filter(|process| process.component == edit.component);
            own.any(|p| {
                edit.arguments_match(&template_flags(self.profile(), edit.component, &p.args))
            }) && manifest::fields_match(pod, edit)
        };
        // No process shows a side file or a restart, so for those the latest run decides.
        let mut last_goals = BTreeMap::new();
        for run in
            runs.iter().filter(|run| run.state.touched && run.state.direction == Direction::Forward)
        {
            let Some(set) = run.start.goal.set() else { continue };
            last_goals.retain(|_, earlier: &mut &Goal| {
                !set.reverts.iter().any(|it| earlier.concerns(it))
            });
            last_goals.insert(set.digest(), &run.start.goal);
        }
        let in_effect = |goal: &&Goal| {
            let Some(set) = goal.set().filter(|set| goal.applies() && !set.only_syncs()) else {
                return false;
            };
            let is_applied = last_goals.get(&set.digest()).is_some_and(|last| last.applies());
            let holds = |edit: &Edit| shows(edit) && (is_applied || edit.is_only_arguments());
            set.changes.iter().all(|change| {
                let pods = node.live_manifests.sources.iter().map(|source| &source.pod).collect();
                let resolved =
                    ConditionContext::Pods(pods, &self.master.node_values(&node)).resolve(change);
                resolved.and_then(Resolved::unless_refused).is_ok_and(|r| r.edits.iter().all(holds))
            })
        };
        let goals = runs.iter().map(|run| &run.start.goal);
        goals.filter(in_effect).map(|goal| state_store.key.keyed_hash(&goal.identity())).collect()
    }
}
