//! Driving runs in front of an operator: one at a time, with consent, and with progress shown.

use std::time::{Duration, Instant};

use super::args::Waiting;
use super::failure::{Exit, Failure};
use super::operator::{self, Operator};
use super::output::{Report, tell};
use super::progress::Progress;
use super::verdict;
use crate::cause;
use crate::host::process;
use crate::run::driver::drive;
use crate::run::event::{Direction, Event, Finding, Observed};
use crate::run::journal::Run;
use crate::run::master::Master;
use crate::run::outcomes;
use crate::run::report::Voice;
use crate::run::state::{Outcome, Phase};
use crate::run::steps::Live;
use crate::run::store::Turn;

pub struct Desk<'a> {
    master: &'a Master,
    pub operator: Operator,
    lock_wait: Duration,
    progress: Progress,
}

impl<'a> Desk<'a> {
    pub fn new(master: &'a Master, &Waiting { yes, lock_wait }: &Waiting) -> Result<Self, Failure> {
        Ok(Self {
            master,
            operator: Operator::attend(yes)?,
            lock_wait,
            progress: Progress::default(),
        })
    }

    pub async fn await_turn(&self) -> Result<Turn, Failure> {
        let began = Instant::now();
        let mut told = false;
        loop {
            if let Some(turn) = self.master.store.try_turn()? {
                return Ok(turn);
            }
            let busy =
                format!("another quorate command is at work on {}", self.master.settings.node);
            if began.elapsed() >= self.lock_wait || *self.operator.cancelled.borrow() {
                return Err(Failure::new(
                    Exit::LockBusy,
                    format!("{busy}\nNothing was changed. See `quorate status`."),
                ));
            }
            if !told && began.elapsed() > Duration::from_millis(500) {
                tell(&format!("waiting: {busy}\n"));
                told = true;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn resume(
        &self,
        run: &mut Run,
        direction: Direction,
        allow_outage: bool,
    ) -> Result<(), Failure> {
        tell(&format!(
            "run {} ({}): {}\n",
            run.start.run,
            run.start.goal.title(),
            verdict::standing(run, false)
        ));
        self.operator.confirm(direction.pick("Undo it?", "Finish it?")).await?;
        Ok(run.record(Event::Resumed {
            direction,
            boot: process::boot_id(),
            user: operator::name(),
            allow_outage,
        })?)
    }

    /// Returns the other masters that still lack the change, if that is known.
    pub async fn drive(&self, run: &mut Run) -> Result<Option<Vec<String>>, Failure> {
        let voice = Voice::new(&self.progress);
        let mut live =
            Live::new(self.master, &voice, run, self.lock_wait, self.operator.cancelled.clone());
        match drive(run, &mut live, &voice).await {
            Ok(()) => Ok(live.lacking),
            Err(error) if run.state.touched => {
                let advice = "The run stopped there, and the lock is kept. Make room, then run `quorate recover`.";
                Err(Failure::new(Exit::NeedsPerson, format!("{}\n{advice}", cause::chain(&error))))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub async fn see_through(
        &self,
        mut run: Run,
        turn: Option<Turn>,
        aim: Direction,
        verify_wait: Option<Duration>,
    ) -> Result<Report, Failure> {
        let lacking = self.drive(&mut run).await?;
        // An outcome may be a day away, and the next run need not wait for it.
        drop(turn);
        if run.state.phase == Phase::Ended(Outcome::Applied)
            && lacking.as_ref().is_some_and(Vec::is_empty)
        {
            self.check_outcomes(&mut run, verify_wait).await?;
        }
        Ok(verdict::report(&run, lacking, aim))
    }

    async fn check_outcomes(&self, run: &mut Run, limit: Option<Duration>) -> Result<(), Failure> {
        let (voice, mut findings) = (Voice::new(&self.progress), Vec::new());
        for outcome in run.start.goal.outcomes() {
            let title = outcomes::title(outcome);
            voice.begin(&run.start.run, "outcome", Some(format!("see that {title}")));
            let wait =
                outcomes::await_outcome(self.master, &voice, outcome, run.state.written_at, limit);
            let interrupted = Finding {
                outcome: title,
                result: Observed::NotSeen,
                detail: "the wait was interrupted".into(),
            };
            let finding = self.operator.unless_cancelled(wait).await.unwrap_or(interrupted);
            voice.end((finding.result == Observed::NotSeen).then_some(&finding.detail));
            findings.push(finding);
        }
        if !findings.is_empty() {
            run.record(Event::Outcomes { outcomes: findings })?;
        }
        Ok(())
    }
}
