//! Planning and checking again under the lock, and pulling the images that the plan needs.

use std::time::Duration;

use tokio::time::Instant;

use super::Executor;
use crate::change::Guard;
use crate::checks::Verdict;
use crate::checks::preflight::image::is_present;
use crate::checks::preflight::{self, refusal};
use crate::host::runtime;
use crate::journal::run::Run;
use crate::plan::Plan;
use crate::ports::Env;
use crate::protocol::run::event::{Cause, Fault, RunOptions};

impl Executor<'_> {
    pub(super) async fn check(&mut self, run: &Run) -> Result<(), Fault> {
        let start = &run.start;
        let own_runs = run.lineage();
        self.precheck(run).await?;
        let began = Instant::now();
        loop {
            let proposal =
                self.operation.plan(self.master, start.rollout_position.is_none()).await?;
            if proposal.plan.is_empty() {
                return Err(Fault::new(Cause::NothingToDo, "there is nothing left to do"));
            }
            proposal.require_reviewed(self.master, &start.options).await?;
            let checks = preflight::checks(
                self.master,
                &start.goal,
                &proposal.plan,
                &start.options,
                run.policy(),
                &own_runs,
            );
            if self.checks_pass(run, checks.await, !run.state.unlocked, began).await? {
                self.pull_images(run, &proposal.plan).await?;
                let last = preflight::checks_under_lock(
                    self.master,
                    &start.goal,
                    &proposal.plan,
                    &start.options,
                    run.policy(),
                );
                let last = last.await;
                refusal(last.iter().filter(|check| check.blocks())).map_or(Ok(()), Err)?;
                for check in last.iter().filter(|check| check.verdict != Verdict::Pass) {
                    self.log.note(&check.summary);
                }
                self.proposal = Some(proposal);
                return Ok(());
            }
        }
    }

    async fn pull_images(&self, run: &Run, plan: &Plan) -> Result<(), Fault> {
        let mut cancelled = self.cancelled.clone();
        let pull =
            pull(self.master.env, plan, &run.start.options, self.timeouts().agents, |text| {
                self.log.detail(text)
            });
        tokio::select! {
            biased;
            pulled = pull => pulled.map_err(Fault::refusal),
            Ok(_) = cancelled.wait_for(|cancelled| *cancelled) => self.check_interrupt(run),
        }
    }

    /// Runs the profile's precheck, a harmless test of what the restart command will need as a
    /// unit.
    async fn precheck(&self, run: &Run) -> Result<(), Fault> {
        let Some(precheck) =
            self.profile().restart.as_ref().and_then(|restart| restart.precheck.as_ref())
        else {
            return Ok(());
        };
        self.run_short_command(run, "precheck", &precheck.command, &[].into()).await?.map_err(
            |output| {
                let (line, output) = (precheck.command.join(" "), output.display());
                let message = format!(
                    "`{line}` fails here, and so would the restart\nIts output is in {output}.\n{}",
                    precheck.advice
                );
                Fault::refusal(message)
            },
        )
    }
}

/// Pulls what the kubelet would otherwise pull while the component is down.
async fn pull(
    env: Env,
    plan: &Plan,
    options: &RunOptions,
    deadline: Duration,
    report: impl Fn(&str),
) -> Result<(), String> {
    for (&component, intended) in &plan.intended {
        let Some((_, image)) = intended.images(component) else { continue };
        let always = intended.pod.pull_policy(component) == Some("Always");
        let Ok(present) = is_present(env, image).await else { continue };
        if always || !present {
            report(&format!("pulling {image}"));
            match runtime::pull(env, image, deadline).await {
                Err(reason) if !present => {
                    return Err(format!("{image} cannot be pulled\n{reason}"));
                }
                // The kubelet may be able to pull where quorate cannot. If not, even a rollback
                // cannot start.
                Err(reason) if !options.accepts(Guard::Image) => {
                    return Err(format!(
                        "{image} cannot be pulled, and with imagePullPolicy: Always the kubelet \
                         will not use the copy that is here\n{reason}\n\
                         If the kubelet can pull it, pass --accept image."
                    ));
                }
                Err(_) => report(&format!("{image} cannot be pulled again, and is used as it is")),
                Ok(()) => {}
            }
        }
    }
    Ok(())
}
