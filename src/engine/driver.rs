//! Takes a run through its steps, recording each in the journal before it starts.

use super::progress_log::ProgressLog;
use crate::host;
use crate::journal::run::Run;
use crate::protocol::run::event::{Event, Fault, Step};
use crate::protocol::run::state::Phase;

pub trait Steps {
    /// What the step is called on this host, or `None` if it has nothing to show here.
    fn label(&self, step: Step, run: &Run) -> Option<String>;

    /// Must be safe to repeat, and to interrupt at any point.
    async fn perform(&mut self, step: Step, run: &mut Run) -> Result<(), Fault>;
}

/// Returns when the run has ended or needs a person. An error means that the journal could not be
/// written. With no way to record intent, nothing more is done to the node.
pub async fn drive(
    run: &mut Run,
    steps: &mut impl Steps,
    log: &ProgressLog<'_>,
) -> Result<(), host::Error> {
    let result = advance(run, steps, log).await;
    if result.is_err() && !run.state.touched {
        // This master is untouched, so a full disk here must not keep the lock from the others.
        run.release_reserve();
        let _ = steps.perform(Step::Release, run).await;
    }
    result
}

async fn advance(
    run: &mut Run,
    steps: &mut impl Steps,
    log: &ProgressLog<'_>,
) -> Result<(), host::Error> {
    while let Phase::At(step) = run.state.phase {
        run.record(Event::Began { step })?;
        log.begin(&run.start.run, &step.label(run.state.direction), steps.label(step, run));
        if step == Step::Release {
            // The next lock holder must not find this run's spare copies beside the manifests.
            run.release_reserve();
        }
        let result = steps.perform(step, run).await;
        log.end(result.as_ref().err().map(|fault| fault.message.as_str()));
        let release_failed = result.is_err() && step == Step::Release;
        run.record(match result {
            Ok(()) => Event::Done { step },
            Err(fault) => Event::Failed { step, fault },
        })?;
        if release_failed {
            break;
        }
    }
    Ok(())
}
