//! Taking the lock, and confirming that the run still holds it.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::select_ok;
use tokio::time::{Instant, sleep, timeout};

use super::{Executor, POLL_INTERVAL, format_duration, working_components};
use crate::cause;
use crate::change::Component;
use crate::cluster::Error;
use crate::cluster::etcd::Etcd;
use crate::cluster::presence::Presence;
use crate::journal::run::Run;
use crate::observe::masters;
use crate::protocol::lock::{self, LockClaim};
use crate::protocol::records::{Claimant, Lock, Write};
use crate::protocol::run::event::{Cause, Direction, Event, Fault, Step};

/// How long a step that can do without etcd waits for it: enough to try each of three members.
pub(super) const OPTIONAL_ETCD_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_ETCD_READ_TIMEOUT: Duration = Duration::from_secs(1);

enum LockOwnership {
    Ours,
    Lost { marked_down: bool },
}

impl Executor<'_> {
    pub(super) async fn claim(&self, run: &Run) -> LockClaim {
        let node = self.master.node().await;
        let address = match node.address() {
            None => masters::find(&node).await.unwrap_or_default().own,
            known => known,
        };
        let who = Claimant {
            node: run.start.node.clone(),
            address,
            run: run.start.run.clone(),
            change: run.start.goal.title(),
        };
        LockClaim { who, inherits: run.start.inherits.clone() }
    }

    async fn announce_presence(&mut self, claim: &LockClaim) -> Result<(), Error> {
        if self.presence.is_none() {
            let who = claim.who.clone();
            let record = move |lease| Write::RegisterRun { who: who.clone(), lease };
            self.presence =
                Some(Presence::announce(self.master.state_store().await?, record).await?);
        }
        Ok(())
    }

    pub(super) async fn take_lock(&mut self, run: &mut Run) -> Result<(), Fault> {
        match self.queue_for_lock(run, Step::Lock, run.start.options.break_glass.is_some()).await? {
            Ok(()) => Ok(()),
            Err(error) => {
                let why =
                    if run.start.options.break_glass.is_some() { "break-glass: " } else { "" };
                self.log.note(&format!("{why}continuing without the lock, because {error}"));
                Ok(run.record(Event::Unlocked)?)
            }
        }
    }

    /// Queues for the lock. With `may_go_unlocked`, an etcd that keeps failing ends the wait with
    /// the inner error, unless another run held the lock when it was last read: that run's own
    /// restart may be why etcd fails.
    async fn queue_for_lock(
        &mut self,
        run: &Run,
        step: Step,
        may_go_unlocked: bool,
    ) -> Result<Result<(), String>, Fault> {
        let (claim, began) = (self.claim(run).await, Instant::now());
        let step = step.label(run.state.direction);
        self.times_queued += 1;
        let (mut taken, mut answered) = (false, began);
        loop {
            self.check_interrupt(run)?;
            if may_go_unlocked && let Ok(cluster_state) = self.master.cluster_state().await {
                taken = cluster_state.lock != Lock::Free && claim.holder(&cluster_state).is_none();
            }
            let attempt = async {
                self.announce_presence(&claim).await?;
                let state_store = self.master.state_store().await?;
                let may_hold = &mut self.may_hold_lock;
                let decide = |cluster_state: &_| match claim.take(
                    cluster_state,
                    &step,
                    self.master.env.now(),
                ) {
                    Ok(writes) => {
                        *may_hold = true;
                        (writes, None)
                    }
                    Err(obstacle) => (Vec::new(), Some((obstacle, lock::advice(cluster_state)))),
                };
                state_store.update(decide).await
            };
            let (obstacle, advice) = match attempt.await {
                Ok(None) => return Ok(Ok(())),
                Ok(Some(obstacle)) => {
                    (taken, answered) = (true, Instant::now());
                    obstacle
                }
                Err(error @ Error::NoSpace) if self.operation.frees_etcd_space() => {
                    let cluster_state = self.master.cluster_state().await?;
                    if cluster_state.lock == Lock::Free || claim.holder(&cluster_state).is_some() {
                        return Ok(Err(error.to_string()));
                    }
                    (lock::describe(&cluster_state, self.master.env.now()), None)
                }
                Err(error)
                    if may_go_unlocked && !taken && answered.elapsed() >= OPTIONAL_ETCD_TIMEOUT =>
                {
                    return Ok(Err(cause::chain(&error).replace('\n', "; ")));
                }
                Err(error) => (cause::chain(&error), None),
            };
            if began.elapsed() >= self.lock_wait {
                let message = format!(
                    "the lock was not free within {}\n{obstacle}",
                    format_duration(self.lock_wait)
                );
                let message = [message].into_iter().chain(advice).collect::<Vec<_>>().join("\n");
                return Err(Fault::new(Cause::LockBusy, message));
            }
            self.log.detail(&obstacle);
            sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn needs_etcd(&self, run: &Run) -> bool {
        let state = &run.state;
        // Checking the node's health is slow, so it is done only where it decides the answer.
        state.needs_etcd(true) || state.needs_etcd(false) && !self.is_unhealthy(run).await
    }

    /// Whether this is a rollback, and no member of etcd serves. Nobody can then take the lock, and
    /// there is no quorum to protect, so each request to etcd would only prolong the outage.
    pub(super) async fn is_rollback_without_etcd(&mut self, run: &Run) -> bool {
        if run.state.direction == Direction::Forward {
            return false;
        }
        if self.etcd_unavailable_at.is_some_and(|at| at.elapsed() < OPTIONAL_ETCD_TIMEOUT) {
            return true;
        }
        let unavailable = self.etcd_serves().await == Some(false);
        self.etcd_unavailable_at = unavailable.then(Instant::now);
        unavailable
    }

    /// Asks once more, briefly. What `is_rollback_without_etcd` found may be seconds old, and this
    /// member may since have become part of a quorum that needs it.
    pub(super) async fn has_etcd_returned(&mut self) -> bool {
        let serves = timeout(LAST_ETCD_READ_TIMEOUT, self.etcd_serves()).await == Ok(Some(true));
        self.etcd_unavailable_at.take_if(|_| serves);
        serves
    }

    /// Whether any member serves a read. `None` if no member is known.
    async fn etcd_serves(&self) -> Option<bool> {
        let remembered = || {
            Etcd::new(
                self.master.env,
                &self.master.etcd_access(),
                self.master.store.cached_members(),
            )
        };
        let known = timeout(POLL_INTERVAL, self.master.etcd()).await.ok().and_then(Result::ok);
        let etcd = known.or_else(|| remembered().ok().map(Rc::new))?;
        // Try twice, since an election can fail one read.
        let serves = async |member| match etcd.health(&member).await {
            Ok(()) => Ok(()),
            Err(_) => etcd.health(&member).await,
        };
        let reads: Vec<_> =
            etcd.members().into_iter().map(|member| Box::pin(serves(member))).collect();
        if reads.is_empty() { None } else { Some(select_ok(reads).await.is_ok()) }
    }

    /// Records the step in the lock, and queues again if the lock was taken away. Unless `needed`,
    /// the run goes on when etcd does not answer: a rollback needs nothing but the node.
    pub async fn confirm_lock(&mut self, run: &Run, step: Step, needed: bool) -> Result<(), Fault> {
        let began = Instant::now();
        loop {
            self.check_interrupt(run)?;
            if run.state.unlocked || self.is_rollback_without_etcd(run).await {
                return Ok(());
            }
            let reason = match timeout(OPTIONAL_ETCD_TIMEOUT, self.ownership(run, step)).await {
                Ok(Ok(LockOwnership::Ours)) => return Ok(()),
                Ok(Ok(LockOwnership::Lost { marked_down })) => {
                    // The others already count this master as down, and it really is down.
                    if marked_down && !needed && self.is_unhealthy(run).await {
                        self.withdraw_presence().await;
                        return Ok(());
                    }
                    self.log.note("the lock was taken from this run; queueing again");
                    // Rejoin at the back of the queue, since its old place was the holder's.
                    self.withdraw_presence().await;
                    return self.queue_for_lock(run, step, false).await.map(drop);
                }
                Ok(Err(error)) => cause::chain(&error),
                Err(_) => "etcd did not answer".into(),
            };
            if !needed {
                return Ok(());
            }
            if began.elapsed() >= self.timeouts().cluster {
                return Err(Fault::refusal(format!(
                    "cannot confirm that this run holds the lock: {reason}"
                )));
            }
            self.log.detail(&reason);
            sleep(POLL_INTERVAL).await;
        }
    }

    /// As `confirm_lock`, but says whether the lock was this run's all along.
    pub(super) async fn kept_lock(
        &mut self,
        run: &Run,
        step: Step,
        needed: bool,
    ) -> Result<bool, Fault> {
        let before = self.times_queued;
        self.confirm_lock(run, step, needed).await?;
        Ok(self.times_queued == before)
    }

    async fn ownership(&mut self, run: &Run, step: Step) -> Result<LockOwnership, Error> {
        let claim = self.claim(run).await;
        let step = self.activity.clone().unwrap_or_else(|| step.label(run.state.direction));
        // A run that takes over may still be refused until it touches the node, so until then the
        // lock stays in the old run's name.
        let may_update_lock = run.state.touched || claim.inherits.is_empty();
        let state_store = self.master.state_store().await?;
        let ownership = state_store.update(|cluster_state| {
            match claim.update_step(cluster_state, &step, false) {
                Some(writes) => {
                    (if may_update_lock { writes } else { Vec::new() }, LockOwnership::Ours)
                }
                None => {
                    let marked_down =
                        cluster_state.is_marked_down(claim.who.address, &claim.who.node);
                    (Vec::new(), LockOwnership::Lost { marked_down })
                }
            }
        });
        let ownership = ownership.await?;
        if matches!(ownership, LockOwnership::Ours) {
            self.announce_presence(&claim).await?;
        }
        Ok(ownership)
    }

    pub(super) async fn is_unhealthy(&self, run: &Run) -> bool {
        let (state, working) = (&run.state, working_components(self.master).await);
        state.planned.as_ref().is_some_and(|planned| match (state.direction, state.stage) {
            // Damage from an earlier stage must not relax the checks of a later one.
            (Direction::Forward, 1..) => planned
                .stages
                .iter()
                .take(state.stage)
                .flat_map(|stage| &stage.restarts)
                .any(|it| Component::CONTROL_PLANE.contains(it) && !working.contains(it)),
            _ => !planned.required.is_subset(&working),
        })
    }

    pub(super) async fn withdraw_presence(&mut self) {
        if let Some(presence) = self.presence.take() {
            presence.withdraw().await;
        }
    }
}
