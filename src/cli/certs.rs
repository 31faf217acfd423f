//! `certs`: lists, renews and extends the control plane's certificates.

use std::path::PathBuf;

use clap::Subcommand;
use jiff::Timestamp;
use serde_json::json;

use super::failure::Failure;
use super::output::{BAD, BOLD, Exit, GOOD, Report, WARNING, paint, table, word};
use super::rollout::{ProcedureArgs, start};
use super::session::CliSession;
use crate::checks::health::{EXPIRY_WARNING, format_age};
use crate::list;
use crate::observe::master::Master;
use crate::operations::certificates::inventory::{self, Entry, State};
use crate::operations::certificates::names::parse_name;
use crate::operations::certificates::revive::{self, Health};
use crate::operations::request::{OutcomeWait, Task};
use crate::operations::{self, questions};
use crate::protocol::rollout::Procedure;
use crate::protocol::run::event::{Direction, RunOptions};
use crate::protocol::run::goal::{Goal, JobAction};

#[derive(Debug, Subcommand)]
pub enum CertsCommand {
    /// Renew the certificates on every master in turn, or on this one if they have expired
    Renew(ProcedureArgs),
    /// Add names or addresses to the apiserver's certificate on every master
    AddName {
        /// A host name or an IP address
        #[arg(required = true, value_name = "NAME", value_delimiter = ',', value_parser = parse_name)]
        names: Vec<String>,
        #[command(flatten)]
        args: ProcedureArgs,
    },
}

pub async fn certs(master: &Master, command: Option<CertsCommand>) -> Result<Report, Failure> {
    match command {
        None => Ok(list_all(master).await),
        Some(CertsCommand::Renew(args)) => {
            match &revive::expired_on_broken_master(master).await[..] {
                [] => start::procedure(master, Procedure::RenewCertificates, &args).await,
                expired => revive(master, expired, &args).await,
            }
        }
        Some(CertsCommand::AddName { names, args }) => {
            let report = start::procedure(master, Procedure::AddNames(names), &args).await?;
            Ok(match report.is_done() && !master.profile().installer.kubeadm_config {
                true => report.with_appended_text(
                    "Add the name to your installer's settings too, or it may reissue the \
                     certificate without it.\n",
                ),
                false => report,
            })
        }
    }
}

async fn list_all(master: &Master) -> Report {
    let (own, others) = tokio::join!(
        inventory::inspect(master),
        Box::pin(questions::ask_others::<Vec<Entry>>(master, inventory::TOPIC))
    );
    let mut reports = others.unwrap_or_else(|fault| {
        let reason = fault.message.lines().next().unwrap_or_default();
        [("other masters".into(), Err(reason.into()))].into()
    });
    reports.insert(master.settings.node.clone(), Ok(own));

    let (now, mut text) = (master.env.now(), Vec::new());
    let (mut hosts, mut faults, mut unchecked) = (Vec::new(), Vec::new(), Vec::new());
    for (node, report) in &reports {
        let entries = match report {
            Ok(entries) => entries,
            Err(reason) => {
                unchecked.push(format!("{node}: {reason}"));
                continue;
            }
        };
        let rows = Vec::from_iter(entries.iter().map(|entry| row(entry, now)));
        let heading = ["FILE", "KIND", "EXPIRES", "LEFT", "USED BY", "STATE"];
        text.push(format!("{}\n{}", paint(BOLD, node), table(heading, &rows)));
        hosts.push(json!({"node": node, "certificates": entries}));
        let count =
            |is_bad: &dyn Fn(&Entry) -> bool| entries.iter().filter(|it| is_bad(it)).count();
        let expired = count(&|it| it.expires <= now && it.state != State::Unused);
        let stale = count(&|it| it.state == State::NotServed);
        faults
            .extend((expired > 0).then(|| format!("{node} uses {expired} expired certificate(s)")));
        faults.extend((stale > 0).then(|| format!("{node} does not serve {stale} of its file(s)")));
    }
    let json = json!({"hosts": hosts, "unchecked": unchecked});
    let report = Report::new("Certificates", json, text.join("\n"));
    let (prefix, advice) = match (faults.is_empty(), unchecked.is_empty()) {
        (true, true) => return report,
        (true, false) => ("incomplete", None),
        (false, _) => ("attention", Some("`quorate certs renew` renews and restarts.".into())),
    };
    let unchecked = unchecked.into_iter().map(|line| format!("not listed: {line}"));
    let lines = Vec::from_iter(faults.into_iter().chain(unchecked).chain(advice));
    report.with_error(Exit::Refused, lines.join("\n")).with_error_prefix(prefix)
}

fn row(entry: &Entry, now: Timestamp) -> [String; 6] {
    let left = match entry.expires.duration_since(now) {
        left if !left.is_positive() => paint(BAD, "expired"),
        left if left < EXPIRY_WARNING => paint(WARNING, format_age(left)),
        left => format_age(left),
    };
    let state = word(entry.state).replace('-', " ");
    [
        entry.path.display().to_string(),
        word(entry.kind),
        entry.expires.strftime("%F").to_string(),
        left,
        list(entry.used_by.iter().map(|it| it.name().trim_start_matches("kube-"))),
        match entry.state {
            State::Unused => String::new(),
            State::Loaded | State::Served => paint(GOOD, state),
            State::NewerThanProcess | State::Unknown => paint(WARNING, state),
            State::NotServed => paint(BAD, state),
        },
    ]
}

async fn revive(
    master: &Master,
    expired: &[PathBuf],
    args: &ProcedureArgs,
) -> Result<Report, Failure> {
    let node = &master.settings.node;
    let (name, job_action) = (Procedure::RenewCertificates.name().into(), JobAction::Revive);
    let goal = Goal::Job { name, attempt: String::new(), job_action };
    operations::for_goal(&goal).plan(master, true).await?;
    let paths = Vec::from_iter(expired.iter().map(|it| it.display().to_string()));
    let plan = format!(
        "{node} is down, and these certificates have expired:\n  {}\n\
         They are backed up and renewed on this master alone, without the lock if etcd cannot give \
         it.\nThe apiserver, the controller-manager, the scheduler and the kubelet then restart. \
         That is never undone.\n",
        paths.join("\n  ")
    );
    let report = |state: &str, waits_for: &[String], text| {
        let json = json!({"node": node, "state": state, "expired": paths, "waitsFor": waits_for});
        Report::new("Revival", json, text)
    };
    if args.options.dry_run {
        let exit = if args.options.exit_code { Exit::Pending } else { Exit::Done };
        return Ok(report("planned", &[], plan).with_exit(exit));
    }
    let session = CliSession::new(master, &args.options.waiting)?;
    master.env.terminal.tell(&plan);
    session.operator.confirm(&format!("Renew them on {node}?")).await?;
    let options = RunOptions {
        break_glass: Some("the certificates have expired".into()),
        allow_outage: args.options.allow_outage,
        reason: args.options.reason.clone(),
        ..RunOptions::default()
    };
    let (task, local_lock) = (Task::begin(goal, options), session.await_local_lock().await?);
    let ending = session.submit(task, local_lock, OutcomeWait::Skip).await?;
    let of_run = super::run_result::report_ended(master, ending, Direction::Forward).await?;
    if !of_run.is_success() {
        return Ok(of_run);
    }
    let renewed = format!("{} the certificates on {node}", paint(GOOD, "renewed"));
    Ok(match revive::health(master).await {
        Health::Works => {
            let text = format!("{renewed}, and it works again\nRun this on each master that is still down.\n");
            report("working", &[], text)
        }
        Health::WaitsFor(others) => {
            let text = format!(
                "{renewed}\netcd has no quorum yet. Run the same command on {}.\n",
                list(&others)
            );
            report("waiting", &others, text)
        }
        Health::Broken(reason) => report("down", &[], format!("{renewed}\n")).with_error(
            Exit::OutcomeNotSeen,
            format!(
                "{node} is still down: {reason}\n\
                 Run this on each other master whose certificates have expired, then see `quorate doctor`."
            ),
        ),
    })
}
