//! Fixing a full etcd, even on hosts that have no `etcdctl`, and adding a host that runs only etcd.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use serde_json::json;

use crate::checks::health::format_size;
use crate::cli::args::{Format, SessionArgs};
use crate::cli::failure::Failure;
use crate::cli::operator::Operator;
use crate::cli::output::{Exit, Report};
use crate::cli::session::CliSession;
use crate::cluster::state_store::read_key;
use crate::observe::master::Master;
use crate::operations::etcd_host;
use crate::operations::request::{OutcomeWait, Task};
use crate::ports::Env;
use crate::protocol::run::event::{Event, RunOptions};
use crate::protocol::run::goal::{Goal, JobAction};
use crate::protocol::seal::Key;

/// Long enough to wait for the agent, which periodically holds the local lock for a moment.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn defrag(master: &Master, compact: bool, yes: bool) -> Result<Report, Failure> {
    let (session, etcd) = (
        CliSession::new(master, &SessionArgs { yes, lock_wait: LOCK_TIMEOUT })?,
        master.etcd().await?,
    );
    session
        .operator
        .confirm(
            "Defragment the members one at a time? Each is unavailable while it is defragmented.",
        )
        .await?;
    let local_lock = session.await_local_lock().await?;
    // A run that needs a person may be stuck because etcd is full, so it does not block this
    // command. That run is left untouched.
    let stuck = match master.store.open_run()? {
        Some(run) if !run.state.is_stuck() || !etcd.is_full().await? => {
            return Err(Failure::new(
                Exit::LockBusy,
                format!("run {} has not ended; see `quorate status`", run.start.run),
            ));
        }
        open => open.map(|run| run.start.run),
    };
    let goal = Goal::Job {
        name: "etcd".into(),
        attempt: String::new(),
        job_action: JobAction::Defragment { compact, threshold: None },
    };
    let task = Task::Begin { goal: goal.into(), options: RunOptions::default(), stuck, part: None };
    let run = master.store.run(&session.submit(task, local_lock, OutcomeWait::Skip).await?.run)?;
    let (mut members, mut text) = (Vec::new(), String::new());
    for record in &run.records {
        if let Event::Defragmented { member, before, after } = &record.event {
            text +=
                &format!("{member}: from {} to {}\n", format_size(*before), format_size(*after));
            members.push(json!({"name": member, "before": before, "after": after}));
        }
    }
    let report = Report::new("Defragmentation", json!({"members": members}), text);
    Ok(match (&run.state.cleanup_fault, &run.state.fault) {
        (Some(fault), _) => {
            let advice = "Run `quorate recover` here once etcd answers.";
            report.with_error(
                Exit::NeedsPerson,
                format!("the lock could not be released: {}\n{advice}", fault.message),
            )
        }
        (None, Some(fault)) => {
            report.with_error(Failure::from(fault.clone()).exit, fault.message.clone())
        }
        (None, None) => report,
    })
}

pub async fn disarm(master: &Master, yes: bool) -> Result<Report, Failure> {
    let (operator, etcd) = (Operator::new(master.env, yes)?, master.etcd().await?);
    let full = etcd.is_full().await?;
    if full {
        operator.confirm("Clear the NOSPACE alarm? It returns if a member is still full.").await?;
        tracing::warn!("{} clears etcd's NOSPACE alarm", master.env.terminal.user());
        etcd.disarm_nospace().await?;
    }
    let text = if full {
        "etcd takes writes again\n"
    } else {
        "nothing to do: there is no NOSPACE alarm\n"
    };
    Ok(Report::new("Disarming", json!({"changed": full}), text.into()))
}

pub fn share_key(master: &Master, format: Format) -> Result<Report, Failure> {
    if std::io::stdout().is_terminal() || format == Format::Json {
        let message = "the key is a secret, so it is not printed to a terminal or as JSON\n\
            Pipe it, with no --output, into `ssh HOST sudo quorate etcd install-key`.";
        return Err(Failure::new(Exit::Usage, message));
    }
    let unnamed = || {
        Failure::new(
            Exit::Refused,
            "no manifest names the service-account signing key; set keyFile",
        )
    };
    let key = read_key(master.env.fs, &master.key_path().ok_or_else(unnamed)?)?;
    Ok(Report::new("SealingKey", json!({}), key.export()).verbatim())
}

pub async fn install_key(env: Env, config_dir: &Path) -> Result<Report, Failure> {
    let key = Key::import(&crate::cli::change::read(env.fs, Path::new("-"))?);
    let key =
        key.map_err(|reason| Failure::new(Exit::Usage, format!("standard input: {reason}")))?;
    let written = etcd_host::install_key(env, config_dir, &key).await?;
    let text = String::from_iter(written.iter().map(|path| format!("wrote {}\n", path.display())));
    let text = text + "With quorate.service running, this host now takes part in rollouts.\n";
    Ok(Report::new("SealingKey", json!({"written": written}), text))
}
