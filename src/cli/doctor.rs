//! `doctor`: diagnoses known faults and prints the commands that fix them.

use std::time::Duration;

use serde_json::json;

use super::output::{BAD, DIM, Report, paint};
use crate::checks::doctor::{Diagnosis, DiagnosisInput};
use crate::checks::health;
use crate::list;
use crate::observe::control_plane::{Deadline, Depth};
use crate::observe::cron_job;
use crate::observe::master::Master;
use crate::observe::proposal::running_version;
use crate::operations::drift;
use crate::operations::etcd::survey::Survey;

pub async fn doctor(master: &Master, timeout: Duration) -> Report {
    let deadline = Deadline(tokio::time::Instant::now() + timeout);
    let cron_jobs = deadline.run(async {
        let node = master.node().await;
        Ok((running_version(&node).await?, cron_job::stuck_jobs(&*node.api?).await?))
    });
    let survey = tokio::time::timeout(timeout, Box::pin(Survey::take(master, &[])));
    let (observed, cron_jobs, survey) =
        tokio::join!(master.observe(timeout, Depth::Quick), cron_jobs, survey);
    let has_lost_etcd_data = survey.is_ok_and(|it| it.is_ok_and(|it| it.has_lost_data()));
    let mut unchecked = Vec::from_iter(cron_jobs.as_ref().err().map(|_| "CronJobs"));
    unchecked.extend(observed.etcd.is_err().then_some("etcd's quota"));
    unchecked.extend(observed.cluster_state.is_err().then_some("the lock"));
    let (version, stuck) = cron_jobs.ok().unzip();
    let (profile, stuck) = (master.profile(), &stuck.unwrap_or_default());
    let mut faults = DiagnosisInput {
        observed: &observed,
        profile,
        version,
        stuck_cron_jobs: stuck,
        has_lost_etcd_data,
    }
    .faults();
    faults.extend(
        drift::check(master, observed.cluster_state.as_ref().ok(), timeout / 4)
            .await
            .and_then(Diagnosis::from_drift_check),
    );

    let mut text: String = faults.iter().map(format_fault).collect::<Vec<_>>().join("\n");
    if faults.is_empty() {
        text += &format!("no known fault on {}\n", master.settings.node);
        if health::evaluate(&observed).iter().any(|finding| finding.check.blocks()) {
            text += "However, the control plane is not healthy; see `quorate health`.\n";
        }
    }
    if !unchecked.is_empty() {
        text += &format!("Could not check {}.\n", list(&unchecked));
    }
    Report::new(
        "Diagnosis",
        json!({"node": master.settings.node, "faults": faults, "unchecked": unchecked}),
        text,
    )
}

fn format_fault(fault: &Diagnosis) -> String {
    let mut text = format!("{} {}\n", paint(BAD, format_args!("{}:", fault.name)), fault.summary);
    text.extend(fault.evidence.iter().map(|line| format!("  {}\n", paint(DIM, line))));
    for steps in fault.fix.chunk_by(|a, b| a.on == b.on) {
        text += &format!("  As root, on {}:\n", steps[0].on);
        text.extend(steps.iter().map(|step| format!("      {}\n", step.command)));
    }
    text.extend(fault.advice.iter().map(|advice| format!("  {advice}\n")));
    text
}
