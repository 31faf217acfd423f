//! The steps of a run that only ends this master's leader, so that another copy can win the
//! election. No file changes, and the kubelet starts the same container again.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use tokio::time::{Instant, sleep};

use super::{Live, TICK, span};
use crate::change::Component;
use crate::health::election::Evidence;
use crate::ports::Signal;
use crate::run::event::{Cause, Direction, Event, Fault, Planned, Step};
use crate::run::journal::Run;

/// The lock is taken and released as in any run.
pub(super) const STEPS: RangeInclusive<Step> = Step::Check..=Step::VerifyNode;

pub(super) fn label(step: Step, run: &Run, component: Component) -> Option<String> {
    match (step, run.state.direction) {
        (Step::Restart, Direction::Forward) => Some(format!("end the {component} that leads")),
        (Step::Verify, Direction::Forward) => Some(format!("wait for {component} to return")),
        _ => None,
    }
}

impl Live<'_> {
    /// There is nothing to undo.
    pub(super) async fn hand_over(
        &mut self,
        step: Step,
        run: &mut Run,
        component: Component,
    ) -> Result<(), Fault> {
        match (step, run.state.direction) {
            (Step::BackUp, _) => {
                let planned =
                    Planned { disrupts: BTreeSet::from([component]), ..Planned::default() };
                Ok(run.record(Event::Planned(planned.into()))?)
            }
            (Step::Restart, Direction::Forward) if !run.state.disrupted => {
                self.end_leader(run, component).await
            }
            (Step::Verify, Direction::Forward) => self.await_return(component).await,
            _ => Ok(()),
        }
    }

    async fn end_leader(&mut self, run: &mut Run, component: Component) -> Result<(), Fault> {
        self.clear_to_disrupt(run, Step::Restart).await?;
        let node = self.master.node().await;
        let certain = node.leadership(component, Evidence::Metrics).await;
        let process = match &certain {
            Some(leadership) => Some(leadership.process.clone()),
            None => {
                node.leadership(component, Evidence::MetricsOrHostName).await.map(|l| l.process)
            }
        };
        let process = process
            .ok_or_else(|| Fault::new(Cause::Moot, format!("{component} no longer leads here")))?;
        run.record(Event::Disrupting)?;
        process.signal(Signal::SIGTERM);
        let (began, grace) =
            (Instant::now(), node.live.find(component).map(|(pod, _)| pod.grace()));
        while process.is_alive() && Some(began.elapsed()) < grace {
            sleep(TICK / 5).await;
        }
        process.signal(Signal::SIGKILL);
        let releases = self.profile().gap.as_ref().is_none_or(|gap| gap.release_lease);
        if let Some(leadership) = certain.filter(|_| releases) {
            leadership.release(&node).await;
        }
        Ok(())
    }

    async fn await_return(&self, component: Component) -> Result<(), Fault> {
        let (began, limit) = (Instant::now(), self.timeouts().verify);
        while let Err(reason) = self.master.node().await.sight(component).await.sound() {
            if began.elapsed() >= limit {
                let message = format!("{component} was not back after {}: {reason}", span(limit));
                return Err(Fault::new(Cause::Error, message));
            }
            self.voice.detail(&reason);
            sleep(TICK).await;
        }
        Ok(())
    }
}
