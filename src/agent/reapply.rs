//! Applying a drifted change again, if it asks for that, without fighting a person or another tool.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::drift::places;
use super::notice::Notice;
use super::{Agent, LOCK_WAIT, never_cancelled, restraint};
use crate::health::masters;
use crate::host::{files, process};
use crate::plan::drift::Standing;
use crate::run::drift::Wanted;
use crate::run::event::Consent;
use crate::run::goal::Goal;
use crate::run::journal::Run;
use crate::run::master::Master;
use crate::run::order::{Order, Outcomes, Task};
use crate::run::review::Review;
use crate::run::state::{Outcome, Phase};

pub(super) const USER: &str = "agent:drift";
const MOST_TRIES: u32 = 3;
const HELD_BACK: Phase = Phase::Ended(Outcome::Cancelled);
/// A change that held for this long was not being fought over.
const PEACE: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Debug, PartialEq)]
enum Hold {
    ForNow(String),
    ForGood,
}

impl<T: Into<String>> From<T> for Hold {
    fn from(reason: T) -> Self {
        Self::ForNow(reason.into())
    }
}

/// By change, why it was last held back, so that each reason is given once.
#[derive(Default)]
pub(super) struct Reapplier(BTreeMap<String, Hold>);

impl Reapplier {
    pub async fn consider(&mut self, agent: &Agent, master: &Master, wanted: &[Wanted]) {
        let mut drifted = agent.picture.borrow().drift.clone();
        drifted.retain(|drift| drift.state == Standing::Drifted);
        self.0.retain(|name, _| drifted.iter().any(|drift| drift.change == *name));
        for wanted in wanted.iter().filter(|wanted| wanted.change.reapplies()) {
            let name = &wanted.change.name;
            let Some(drift) = drifted.iter().find(|drift| drift.change == *name) else { continue };
            let tried = match drift.overridden {
                true => Err("that would undo part of a later change".into()),
                false => reapply(agent, master, wanted).await,
            };
            let Err(hold) = tried else { return };
            match &hold {
                _ if self.0.get(name) == Some(&hold) => {}
                Hold::ForNow(reason) => tracing::info!("not applying {name} again now: {reason}"),
                Hold::ForGood => {
                    let message = format!(
                        "{name} was lost after each of {MOST_TRIES} tries, and is left for a \
                         person to apply"
                    );
                    Notice::warning("GaveUp", name, &message).send(agent);
                }
            }
            self.0.insert(name.clone(), hold);
        }
    }
}

async fn reapply(agent: &Agent, master: &Master, wanted: &Wanted) -> Result<(), Hold> {
    let (name, quiet) = (&wanted.change.name, master.settings.agent.quiet());
    let board = agent.picture.borrow().board.clone().ok_or("etcd does not answer")?;
    if board.current_rollouts().map_err(|error| error.to_string())?.active().is_some() {
        return Err("a rollout is under way".into());
    }
    let rolled_out = board
        .rollouts
        .standing
        .iter()
        .find(|standing| standing.change == *name)
        .map(|standing| standing.at);
    let mut runs = master.store.changes().map_err(|error| error.to_string())?;
    runs.retain(|run| run.name() == name && Some(run.start.at) >= rolled_out);
    if runs.last().is_some_and(|run| {
        run.state.withdrawn
            || matches!(run.start.goal, Goal::Revert { .. }) && run.start.part.is_none()
    }) {
        return Err("a person reverted it on this master".into());
    }
    let tries = runs.iter().rev().take_while(|run| run.start.user == USER);
    let tries = tries.filter(|run| run.state.phase != HELD_BACK);
    let (tries, untouched): (Vec<_>, Vec<_>) = tries.partition(|run| run.state.touched);
    let starts = |runs: &[&Run]| Vec::from_iter(runs.iter().map(|run| run.start.at));
    back_off(&starts(&tries), quiet, Timestamp::now())?;
    // A run that was refused, or found the lock taken, delays the next but does not count.
    back_off(&starts(&untouched[..untouched.len().min(1)]), quiet, Timestamp::now())?;
    no_upgrade(master, quiet).await?;
    let admit = async || restraint::check(agent, &[], name).await;
    admit().await?;

    let goal = Goal::Apply(wanted.change.clone());
    let review = Review::new(master, goal, Consent::default(), false, None)
        .await
        .map_err(|fault| fault.message)?;
    review.refusal().map_or(Ok(()), |fault| Err(fault.message))?;
    let turn = master.try_turn().ok().flatten().ok_or("another command is at work")?;
    // If the files change while it waits for the lock, whoever changes them is not done.
    let consent = Consent { expect: Some(review.proposal.digest), ..review.consent };
    let task = Task::Begin { goal: review.goal.into(), consent, stuck: None, part: None };
    let order = Order { task, user: USER.into(), lock_wait: LOCK_WAIT, outcomes: Outcomes::Skip };
    let ended = agent.work_if(admit, master, order, turn, Rc::default(), never_cancelled()).await;
    ended.map(drop).map_err(|mishap| mishap.message().into())
}

/// `tries` are those since a person last applied the change, newest first.
fn back_off(tries: &[Timestamp], quiet: Duration, now: Timestamp) -> Result<(), Hold> {
    let Some(last) = tries.first() else { return Ok(()) };
    let count =
        1 + tries.windows(2).take_while(|pair| pair[0].duration_since(pair[1]) < PEACE).count()
            as u32;
    if count >= MOST_TRIES {
        return Err(Hold::ForGood);
    }
    match last.checked_add(quiet.saturating_mul(4_u32.pow(count))) {
        Ok(next) if next <= now => Ok(()),
        next => Err(format!("backing off until {:.0}", next.unwrap_or(Timestamp::MAX)).into()),
    }
}

async fn no_upgrade(master: &Master, quiet: Duration) -> Result<(), String> {
    if process::is_running("kubeadm") {
        return Err("kubeadm is running".into());
    }
    let paths = places(master.profile())
        .flat_map(|path| files::list(path).unwrap_or_else(|_| vec![path.clone()]));
    let mut ages = paths.filter_map(|path| path.metadata().ok()?.modified().ok()?.elapsed().ok());
    if ages.any(|age| age < quiet) {
        return Err(format!(
            "a manifest was written within the last {}",
            humantime::format_duration(quiet)
        ));
    }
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
                return Err(format!("{} does not give its version: {reason}", peer.name));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(minutes_ago: &[i64]) -> Result<(), Hold> {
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
            [Err(Hold::ForNow(_)), Err(Hold::ForNow(_))]
        ));
        assert_eq!(verdict(&[900_000, 900_100, 900_200]), Err(Hold::ForGood));
    }

    #[test]
    fn a_week_of_peace_starts_the_count_again() {
        assert_eq!(verdict(&[20, 20_000, 20_100]), Ok(()));
    }
}
