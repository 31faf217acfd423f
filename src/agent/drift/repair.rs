//! Reapplies settings that an installer has dropped, and repairs any drift of a change that asks
//! for it. It backs off, so as not to fight a person or another tool.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use super::file_watch::manifest_paths;
use super::lost_to_installer::{DroppedSettings, can_be_repaired};
use crate::agent::notifications::Notification;
use crate::agent::{Agent, LOCK_TIMEOUT, never_cancelled, start_conditions};
use crate::change::{ChangeSet, Guard};
use crate::host::{files, process};
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::observe::masters;
use crate::operations::request::{ExecutionRequest, Task};
use crate::operations::review::Review;
use crate::plan::desired::DesiredChange;
use crate::protocol::run::event::RunOptions;
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::{Outcome, Phase};

pub const USER: &str = "agent:drift";
const MAX_ATTEMPTS: u32 = 3;
const APPLIED: Phase = Phase::Ended(Outcome::Applied);
const CANCELLED: Phase = Phase::Ended(Outcome::Cancelled);
/// A repair that lasted this long resets the count of attempts.
const ATTEMPT_RESET_INTERVAL: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Debug, PartialEq)]
enum RepairBlock {
    Temporary(String),
    Permanent,
}

impl<T: Into<String>> From<T> for RepairBlock {
    fn from(reason: T) -> Self {
        Self::Temporary(reason.into())
    }
}

#[derive(Default)]
pub struct Repairer {
    /// Why each change's repair was last postponed, so that each reason is logged once.
    blocks: BTreeMap<String, RepairBlock>,
    versions: ApiserverVersions,
}

/// Tracks how long all apiservers have had the same version.
#[derive(Default)]
struct ApiserverVersions {
    matching_since: Option<Instant>,
}

impl ApiserverVersions {
    /// Fails until the versions have matched for `quiet`. After the last apiserver is upgraded, its
    /// installer still has two more components to upgrade.
    fn require_stable(
        &mut self,
        are_alike: Result<(), String>,
        quiet: Duration,
    ) -> Result<(), String> {
        are_alike.inspect_err(|_| self.matching_since = None)?;
        match self.matching_since.get_or_insert_with(Instant::now).elapsed() < quiet {
            true => Err("an upgrade of another master may not be over".into()),
            false => Ok(()),
        }
    }
}

impl Repairer {
    pub async fn repair_if_due(
        &mut self,
        agent: &Agent,
        master: &Master,
        changes: &[DesiredChange],
        dropped: &DroppedSettings,
    ) {
        let mut drifted = agent.status.borrow().drift.clone();
        drifted.retain(can_be_repaired);
        self.blocks.retain(|name, _| drifted.iter().any(|drift| drift.change == *name));
        let drains = master.profile().restart.as_ref().is_some_and(|restart| restart.drains);
        let mut due = Vec::new();
        for drift in &drifted {
            let Some(last) = changes.iter().rfind(|it| it.name() == drift.change) else { continue };
            let by_installer = dropped.explains(changes, drift);
            if last.change.reapplies() || by_installer && last.change.persists() && !drains {
                match require_due(master, last, by_installer) {
                    Ok(()) => due.push(drift.change.clone()),
                    Err(hold) => self.report_block(agent, &drift.change, hold),
                }
            }
        }
        if due.is_empty() {
            self.versions = ApiserverVersions::default();
            return;
        }
        // Repairing all changes together takes only one restart. If that is refused, try them one
        // by one, so that one change does not block the others.
        if let Err(reason) = require_cluster_idle(agent, master, &mut self.versions).await {
            return due
                .iter()
                .for_each(|name| self.report_block(agent, name, reason.clone().into()));
        } else if due.len() > 1 && repair(agent, master, changes, &due).await.is_ok() {
            return;
        }
        for name in due {
            match repair(agent, master, changes, std::slice::from_ref(&name)).await {
                Ok(()) => return,
                Err(reason) => self.report_block(agent, &name, reason.into()),
            }
        }
    }

    fn report_block(&mut self, agent: &Agent, name: &str, hold: RepairBlock) {
        match &hold {
            _ if self.blocks.get(name) == Some(&hold) => {}
            RepairBlock::Temporary(reason) => {
                tracing::info!("not applying {name} again now: {reason}")
            }
            RepairBlock::Permanent => {
                let message = format!(
                    "{name} is still drifted after {MAX_ATTEMPTS} repair attempts; fix the cause, \
                     then run `quorate sync`"
                );
                Notification::warning("GaveUp", name, &message).send(agent);
            }
        }
        self.blocks.insert(name.into(), hold);
    }
}

/// Whether the change's run history on this master allows a repair now.
fn require_due(
    master: &Master,
    desired: &DesiredChange,
    by_installer: bool,
) -> Result<(), RepairBlock> {
    let (name, quiet) = (desired.name(), master.settings.agent.quiet());
    let mut runs = master.store.changes().map_err(|error| error.to_string())?;
    runs.retain(|run| {
        run.start.goal.concerns_or_syncs(name) && run.start.at >= desired.provenance.since
    });
    let last = runs.iter().rfind(|run| run.state.recorded || run.state.phase == APPLIED);
    if last.is_some_and(|run| {
        run.state.withdrawn || run.start.goal.is_revert() && run.start.rollout_position.is_none()
    }) {
        return Err("a person reverted it on this master".into());
    }
    // Successful repairs after an installer do not count as attempts, however often it runs.
    let is_try =
        |run: &&Run| run.start.user == USER && !(by_installer && run.state.phase == APPLIED);
    let tries = runs.iter().rev().take_while(is_try).filter(|run| run.state.phase != CANCELLED);
    let (tries, untouched): (Vec<_>, Vec<_>) = tries.partition(|run| run.state.touched);
    let starts = |runs: &[&Run]| Vec::from_iter(runs.iter().map(|run| run.start.at));
    back_off(&starts(&tries), quiet, master.env.now())?;
    // A run that was refused, or found the lock taken, delays the next but does not count.
    back_off(&starts(&untouched[..untouched.len().min(1)]), quiet, master.env.now())
}

async fn repair(
    agent: &Agent,
    master: &Master,
    changes: &[DesiredChange],
    names: &[String],
) -> Result<(), String> {
    let set = ChangeSet { skips_images: true, ..ChangeSet::syncing(names.to_vec()) };
    let mut options = RunOptions::default();
    for desired in changes.iter().filter(|desired| set.syncs(desired.name())) {
        options.accept.extend(desired.change.accepts().iter().chain(&desired.provenance.accept));
        // The apiserver already rejects tokens from the issuer that the change's passes introduced,
        // and will until the repair restores it.
        options.accept.extend((desired.pass > 0).then_some(Guard::Tokens));
    }
    // Never skip this guard: another master may now be writing with a key that this one must keep.
    options.accept.remove(&Guard::Encryption);
    let name = set.name.clone();
    let admit = async || start_conditions::check(agent, &[], &name).await;
    admit().await?;

    let review = Review::new(master, Goal::Apply(set), options, false, None).await;
    let review = review.map_err(|fault| fault.message)?;
    review.refusal().map_or(Ok(()), |fault| Err(fault.message))?;
    if review.proposal.plan.is_empty() {
        return Err("none of the drift can be repaired automatically".into());
    }
    let local_lock =
        master.try_local_lock().ok().flatten().ok_or("another quorate command is running")?;
    // Refuse if the files change during the wait for the lock: someone is still editing them.
    let options = RunOptions { expect: Some(review.proposal.digest), ..review.options };
    let task = Task::begin(review.goal, options);
    let request = ExecutionRequest::new(task, USER, LOCK_TIMEOUT);
    let ended = agent
        .execute_if_admitted(admit, master, request, local_lock, Rc::default(), never_cancelled())
        .await;
    ended.map(drop).map_err(|run_error| run_error.message().into())
}

/// `tries` are those since a person last applied the change, newest first.
fn back_off(tries: &[Timestamp], quiet: Duration, now: Timestamp) -> Result<(), RepairBlock> {
    let Some(last) = tries.first() else { return Ok(()) };
    let count = 1 + tries
        .windows(2)
        .take_while(|pair| pair[0].duration_since(pair[1]) < ATTEMPT_RESET_INTERVAL)
        .count() as u32;
    if count >= MAX_ATTEMPTS {
        return Err(RepairBlock::Permanent);
    }
    match last.checked_add(quiet.saturating_mul(4_u32.pow(count))) {
        Ok(next) if next <= now => Ok(()),
        next => Err(format!("backing off until {:.0}", next.unwrap_or(Timestamp::MAX)).into()),
    }
}

/// Whether nothing else is changing the cluster, as far as this master can tell.
async fn require_cluster_idle(
    agent: &Agent,
    master: &Master,
    versions: &mut ApiserverVersions,
) -> Result<(), String> {
    let cluster_state =
        agent.status.borrow().cluster_state.clone().ok_or("etcd does not answer")?;
    if cluster_state.current_rollouts().map_err(|error| error.to_string())?.active().is_some() {
        return Err("a rollout is under way".into());
    }
    if master
        .store
        .damaged()
        .map_err(|error| error.to_string())?
        .iter()
        .any(|it| it.may_have_changed())
    {
        return Err("a run whose journal is damaged may have changed the same settings".into());
    }
    let mut programs =
        master.profile().installer.programs.iter().map(String::as_str).chain(["kubeadm"]);
    if let Some(program) =
        programs.find(|program| process::is_running(master.env.processes, program))
    {
        return Err(format!("{program} is running"));
    }
    let quiet = master.settings.agent.quiet();
    // Checked first, so that this quiet period and the manifests' run at the same time.
    let settled = versions.require_stable(require_same_apiserver_version(master).await, quiet);
    let paths = manifest_paths(master.profile())
        .flat_map(|path| files::list(master.env.fs, path).unwrap_or_else(|_| vec![path.clone()]));
    let mut ages = paths.filter_map(|path| files::unchanged_for(master.env, &path));
    if ages.any(|age| age < quiet) {
        return Err(format!(
            "a manifest was written within the last {}",
            humantime::format_duration(quiet)
        ));
    }
    settled
}

/// Fails if the apiservers' versions differ, as they do in the middle of an upgrade.
pub async fn require_same_apiserver_version(master: &Master) -> Result<(), String> {
    let node = master.node().await;
    let api = node.api.clone()?;
    let own = api.version(node.apiserver()).await?;
    for peer in masters::find(&node).await?.peers {
        match api.version(node.apiserver_at(peer.address)).await {
            Ok(version) if version == own => {}
            Ok(version) => {
                return Err(format!("{} runs {version} and this master {own}", peer.name));
            }
            Err(reason) => {
                return Err(format!("cannot get the apiserver version of {}: {reason}", peer.name));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(minutes_ago: &[i64]) -> Result<(), RepairBlock> {
        let now = Timestamp::UNIX_EPOCH;
        let tries: Vec<_> =
            minutes_ago.iter().map(|ago| now - SignedDuration::from_mins(*ago)).collect();
        back_off(&tries, Duration::from_secs(300), now)
    }

    #[test]
    fn each_try_waits_four_times_as_long_and_the_third_is_the_last() {
        assert_eq!([verdict(&[]), verdict(&[20]), verdict(&[80, 100])], [Ok(()), Ok(()), Ok(())]);
        assert!(matches!(
            [verdict(&[19]), verdict(&[79, 100])],
            [Err(RepairBlock::Temporary(_)), Err(RepairBlock::Temporary(_))]
        ));
        assert_eq!(verdict(&[900_000, 900_100, 900_200]), Err(RepairBlock::Permanent));
    }

    #[test]
    fn apiserver_versions_must_match_for_the_whole_quiet_period() {
        let (mut versions, long) = (ApiserverVersions::default(), Duration::MAX);
        assert!(versions.require_stable(Ok(()), long).is_err());
        assert!(versions.require_stable(Ok(()), Duration::ZERO).is_ok());
        assert!(versions.require_stable(Err("mixed".into()), Duration::ZERO).is_err());
        assert_eq!(versions.matching_since, None);
    }

    #[test]
    fn a_week_without_repairs_resets_the_attempt_count() {
        assert_eq!(verdict(&[20, 20_000, 20_100]), Ok(()));
    }
}
