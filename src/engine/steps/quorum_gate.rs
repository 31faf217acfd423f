//! The gate before every write, restart or command that takes something down.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Executor, POLL_INTERVAL, planned};
use crate::cause;
use crate::change::Component;
use crate::checks::preflight::{cluster, host, refusal, second_etcd};
use crate::checks::{Check, CheckId, Verdict};
use crate::cluster::Error;
use crate::journal::run::Run;
use crate::protocol::records::ClusterState;
use crate::protocol::run::event::{Cause, Direction, Fault, RunOptions, Step};
use crate::protocol::run::goal::JobAction;

/// etcd 3.4 can drop a read while its leader changes, and that member then serves none for 7 s.
const READ_STALL_TIMEOUT: Duration = Duration::from_secs(8);

/// Whether a failed check will go on failing. The leader may have just been moved, by this run.
fn is_final(check: &Check, waited: Duration) -> bool {
    check.verdict == Verdict::Fail && (check.id != CheckId::Quorum || waited >= READ_STALL_TIMEOUT)
}

/// A master whose lock was released by force counts as down, and only the records in etcd say which
/// master that is.
fn unreadable_records_check(error: &Error) -> Check {
    Check::new(CheckId::Records, Verdict::Unknown, "quorate's records in etcd cannot be read")
        .evidence(cause::chain(error).lines().map(Into::into))
}

impl Executor<'_> {
    /// The last check before something is stopped: quorum and the other copies, then the lock.
    pub async fn await_safe_to_disrupt(&mut self, run: &Run, step: Step) -> Result<(), Fault> {
        self.await_safe(run, step, false).await
    }

    /// With `stays_strict`, damage to this master does not relax the checks.
    pub(super) async fn await_safe(
        &mut self,
        run: &Run,
        step: Step,
        stays_strict: bool,
    ) -> Result<(), Fault> {
        let mut has_looked_again = false;
        let (planned, began) = (planned(run)?, Instant::now());
        let options =
            RunOptions { allow_outage: run.state.allow_outage, ..run.start.options.clone() };
        loop {
            if self.is_rollback_without_etcd(run).await && !self.has_etcd_returned().await {
                return Ok(());
            }
            let strict = stays_strict || self.needs_etcd(run).await;
            self.confirm_lock(run, step, strict).await?;
            let (cluster_state, unread) = match self.master.cluster_state().await {
                Ok(cluster_state) => (cluster_state, None),
                Err(error) => (ClusterState::default(), Some(unreadable_records_check(&error))),
            };
            let mut checks = cluster::check_safe_to_stop(
                self.master,
                &cluster_state,
                &planned.disrupts,
                &options,
            )
            .await;
            checks.extend(unread);
            if matches!(run.start.goal.job_action(), Some(JobAction::Command { .. }))
                && run.state.direction == Direction::Forward
            {
                checks.extend(
                    second_etcd::checks(self.master, &cluster_state, options.allow_outage).await,
                );
            }
            match run.state.direction {
                // If the lock was lost for a while, the change may have failed elsewhere meanwhile.
                Direction::Forward if !run.state.disrupted => {
                    checks.extend(
                        host::check_kubeadm_running(self.master.env.processes)
                            .filter(|_| !options.rolling_back),
                    );
                    checks.extend(
                        cluster::check_earlier_failure(
                            self.master,
                            &run.start.goal,
                            &cluster_state,
                            &options,
                        )
                        .await,
                    );
                }
                // A copy that failed verification does not count as working, even if it answers.
                Direction::Undo
                    if run
                        .state
                        .fault
                        .as_ref()
                        .is_some_and(|fault| fault.cause == Cause::Unhealthy) =>
                {
                    let failed = run.state.restarting();
                    checks.retain(|check| {
                        !failed.iter().any(|failed| check.id == CheckId::Component(*failed))
                    });
                }
                _ => {}
            }
            let saw_no_quorum =
                checks.iter().any(|it| it.id == CheckId::Quorum && it.verdict == Verdict::Unknown);
            // If the run has to queue for the lock again, the cluster may change, so it checks
            // again.
            if self.checks_pass(run, checks, strict, began).await? {
                if planned.disrupts.contains(&Component::Etcd) {
                    self.transfer_etcd_leadership(&cluster_state).await;
                }
                if !self.kept_lock(run, step, strict).await? {
                    continue;
                }
                // Without quorum all of that was slow, and one may have formed with this member.
                if !saw_no_quorum || has_looked_again || !self.has_etcd_returned().await {
                    return Ok(());
                }
                has_looked_again = true;
            }
        }
    }

    /// `false` means that the caller should check again. Unless `strict`, an unknown verdict does
    /// not block. A rollback waits even on a failed check, since giving up would need a person.
    pub(super) async fn checks_pass(
        &self,
        run: &Run,
        checks: Vec<Check>,
        strict: bool,
        began: Instant,
    ) -> Result<bool, Fault> {
        self.check_interrupt(run)?;
        let fails = |check: &Check| check.verdict == Verdict::Fail;
        let blocking = checks.iter().filter(|check| fails(check) || (strict && check.blocks()));
        let Some(fault) = refusal(blocking) else { return Ok(true) };
        let settled = run.state.direction == Direction::Forward
            && checks.iter().any(|check| is_final(check, began.elapsed()));
        if settled || began.elapsed() >= self.timeouts().cluster {
            return Err(fault);
        }
        self.log.detail(fault.message.lines().next().unwrap_or_default());
        sleep(POLL_INTERVAL * 4).await;
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_quorum_check_is_final_only_after_a_read_stall_would_be_over() {
        let is_final = |id: CheckId, after| {
            is_final(&Check::new(id, Verdict::Fail, ""), Duration::from_secs(after))
        };
        assert!(!is_final(CheckId::Quorum, 7) && is_final(CheckId::Quorum, 8));
        assert!(is_final(CheckId::Failure, 0));
    }
}
