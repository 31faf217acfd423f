//! The checks under the lock, and the backup that ends them.

use std::collections::BTreeSet;
use std::time::Instant;

use tokio::time::sleep;

use super::{Live, TICK, planned};
use crate::health::{Check, Verdict};
use crate::run::event::{Cause, Direction, Event, Fault, Planned, Step};
use crate::run::journal::Run;
use crate::run::preflight::{self, cluster, refusal};

impl Live<'_> {
    pub(super) async fn check(&mut self, run: &Run) -> Result<(), Fault> {
        let start = &run.start;
        let own_runs = run.lineage();
        let began = Instant::now();
        loop {
            let proposal = preflight::propose(self.master, &start.goal).await?;
            if proposal.plan.is_empty() {
                return Err(Fault::new(Cause::Moot, "there is nothing left to do"));
            }
            proposal.require_digest(&start.consent)?;
            let checks = preflight::checks(
                self.master,
                &start.goal,
                &proposal.plan,
                &start.consent,
                &own_runs,
            );
            if self.passes(run, checks.await, began).await? {
                self.proposal = Some(proposal);
                return Ok(());
            }
        }
    }

    /// The last look before something is stopped: quorum and the other copies, then the lock.
    pub(super) async fn clear_to_disrupt(&mut self, run: &Run, step: Step) -> Result<(), Fault> {
        let (disrupts, began) = (planned(run)?.disrupts, Instant::now());
        let forward = run.state.direction == Direction::Forward;
        loop {
            // If the lock has to be queued for, the cluster is another by the time it is ours.
            self.confirm_lock(run, step, forward).await?;
            let board = self.master.board().await.unwrap_or_default();
            let gates = cluster::gates(self.master, &board, &disrupts, &run.start.consent).await;
            if self.passes(run, gates, began).await? && self.kept_lock(run, step, forward).await? {
                return Ok(());
            }
        }
    }

    /// `false` means "look again". What cannot be known never holds up a rollback or a repair
    /// without etcd; what is known to cost quorum does.
    async fn passes(&self, run: &Run, checks: Vec<Check>, began: Instant) -> Result<bool, Fault> {
        let undoing = run.state.direction == Direction::Undo;
        let fails = |check: &&Check| check.verdict == Verdict::Fail;
        let blocks =
            |check: &&Check| fails(check) || (check.blocks() && !undoing && !run.state.unlocked);
        let Some(fault) = refusal(checks.iter().filter(blocks)) else { return Ok(true) };
        if (!undoing && checks.iter().any(|check| fails(&check)))
            || began.elapsed() >= self.timeouts().cluster
        {
            return Err(fault);
        }
        self.voice.detail(fault.message.lines().next().unwrap_or_default());
        sleep(TICK * 4).await;
        Ok(false)
    }

    pub(super) async fn back_up(&mut self, run: &mut Run) -> Result<(), Fault> {
        let proposal =
            self.proposal.take().ok_or_else(|| Fault::new(Cause::Error, "there is no plan"))?;
        let (plan, node) = (proposal.plan, self.master.node().await);
        let (mut sound, mut required) = (BTreeSet::new(), plan.restarts.clone());
        for component in node.components() {
            let sighting = node.sight(component).await;
            sound.extend(sighting.sound().is_ok().then_some(component));
            required.extend(sighting.works().then_some(component));
        }
        if let Some(stuck) = run.start.inherits.first() {
            required.extend(planned(&self.master.store.run(stuck)?)?.required);
        }
        if let Ok(etcd) = &node.etcd {
            self.master.store.remember(etcd.members())?;
        }
        let planned = Planned {
            digest: proposal.digest,
            files: run.back_up(&plan.files)?,
            expects: plan.expects,
            restarts: plan.restarts,
            disrupts: plan.disrupts,
            sound,
            required,
        };
        Ok(run.record(Event::Planned(planned))?)
    }
}
