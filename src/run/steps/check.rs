//! The checks under the lock, and the backup that ends them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use tokio::time::sleep;

use super::{Live, TICK, planned};
use crate::change::Component;
use crate::health::{Check, Verdict};
use crate::plan::Plan;
use crate::run::event::{Cause, Consent, Direction, Event, Fault, Found, Planned, Step};
use crate::run::journal::Run;
use crate::run::preflight::{self, cluster, image, refusal};

impl Live<'_> {
    pub(super) async fn check(&mut self, run: &Run) -> Result<(), Fault> {
        let start = &run.start;
        let own_runs = run.lineage();
        self.precheck(run).await?;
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
            if self.passes(run, checks.await, !run.state.unlocked, began).await? {
                self.pull_images(run, &proposal.plan).await?;
                self.proposal = Some(proposal);
                return Ok(());
            }
        }
    }

    async fn pull_images(&self, run: &Run, plan: &Plan) -> Result<(), Fault> {
        let mut cancelled = self.cancelled.clone();
        let pull = image::pull(plan, self.timeouts().agents, |text| self.voice.detail(text));
        tokio::select! {
            pulled = pull => pulled.map_err(|reason| Fault::new(Cause::Refused, reason)),
            Ok(_) = cancelled.wait_for(|cancelled| *cancelled) => self.heed_interrupt(run),
        }
    }

    /// Tries, harmlessly, what the restart command will need when it runs as a unit.
    async fn precheck(&self, run: &Run) -> Result<(), Fault> {
        let Some(precheck) =
            self.profile().restart.as_ref().and_then(|restart| restart.precheck.as_ref())
        else {
            return Ok(());
        };
        self.run_check(run, "precheck", &precheck.command).await?.map_err(|output| {
            let (line, output) = (precheck.command.join(" "), output.display());
            let message = format!(
                "`{line}` fails here, and so would the restart\nIts output is in {output}.\n{}",
                precheck.advice
            );
            Fault::new(Cause::Refused, message)
        })
    }

    /// The last look before something is stopped: quorum and the other copies, then the lock.
    pub(super) async fn clear_to_disrupt(&mut self, run: &Run, step: Step) -> Result<(), Fault> {
        let (planned, began) = (planned(run)?, Instant::now());
        let consent = Consent { allow_outage: run.state.allow_outage, ..run.start.consent.clone() };
        loop {
            let strict = self.needs_etcd(run).await;
            self.confirm_lock(run, step, strict).await?;
            let board = self.master.board().await.unwrap_or_default();
            let mut checks = cluster::gates(self.master, &board, &planned.disrupts, &consent).await;
            match run.state.direction {
                // If the lock was lost for a while, the change may have failed elsewhere meanwhile.
                Direction::Forward if !run.state.disrupted => {
                    checks.extend(
                        cluster::failed_before(self.master, &run.start.goal, &board, &consent)
                            .await,
                    );
                }
                // A copy that has failed its proof is not a working one, however it answers.
                Direction::Undo
                    if run
                        .state
                        .fault
                        .as_ref()
                        .is_some_and(|fault| fault.cause == Cause::Broke) =>
                {
                    let failed = run.state.restarting();
                    checks.retain(|check| !failed.iter().any(|failed| check.name == failed.name()));
                }
                _ => {}
            }
            // If the lock has to be queued for, the cluster is another by the time it is ours.
            if self.passes(run, checks, strict, began).await? {
                if planned.disrupts.contains(&Component::Etcd) {
                    self.hand_over_etcd(&board).await;
                }
                if self.kept_lock(run, step, strict).await? {
                    return Ok(());
                }
            }
        }
    }

    /// `false` means "look again". Unless `strict`, what cannot be known is no obstacle. A
    /// rollback waits even on a failed check, since its only other way out is a person.
    async fn passes(
        &self,
        run: &Run,
        checks: Vec<Check>,
        strict: bool,
        began: Instant,
    ) -> Result<bool, Fault> {
        self.heed_interrupt(run)?;
        let fails = |check: &Check| check.verdict == Verdict::Fail;
        let blocking = checks.iter().filter(|check| fails(check) || (strict && check.blocks()));
        let Some(fault) = refusal(blocking) else { return Ok(true) };
        let settled = run.state.direction == Direction::Forward && checks.iter().any(fails);
        if settled || began.elapsed() >= self.timeouts().cluster {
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
        for stuck in &run.start.inherits {
            required.extend(
                self.master
                    .store
                    .run(stuck)?
                    .state
                    .planned
                    .into_iter()
                    .flat_map(|plan| plan.required),
            );
        }
        if self.master.wants_snapshot(&plan) {
            self.snapshot(run, &node, sound.contains(&Component::Etcd)).await?;
        }
        if let Ok(etcd) = &node.etcd {
            self.master.store.remember(etcd.members())?;
        }
        let processes = node.processes.iter().filter(|p| plan.restarts.contains(&p.component));
        let found: BTreeMap<_, _> =
            processes.map(|p| (p.component, Found { process: p.identity, pod: p.pod() })).collect();
        // Where one pod cannot be told from the next, the process has to be.
        let untold = plan.replaces.iter().filter(|c| found.get(c).is_some_and(|f| f.pod.is_none()));
        let renews = plan.renews.iter().chain(untold).copied().collect();
        let (files, side) = run.back_up(&plan)?;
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
        };
        Ok(run.record(Event::Planned(planned.into()))?)
    }
}
