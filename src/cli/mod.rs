//! The command line: parses arguments, runs the command, and prints the result as text or JSON.

mod args;
mod bundle;
mod certs;
mod change;
mod changes;
mod cis;
mod doctor;
mod drift;
mod etcd;
mod export;
mod failure;
mod health;
mod history;
mod jobs;
mod lock;
mod manual;
mod offline;
mod operator;
mod output;
mod plan;
mod progress;
mod recipes;
mod records;
mod removal;
mod request;
mod rollout;
mod rotate;
mod run;
mod run_result;
mod session;
mod status;
mod sync;
mod upgrade;
mod validate;

use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::host::{detect, sandbox};
use crate::observe::master::Master;
use crate::ports::sandbox::Kind;
use crate::ports::{Env, Fs};
use args::{BundleCommand, Cli, Command, LockCommand};
use failure::Failure;
use output::{Exit, Report};
use request::RunRequest;

/// Execs a program inside a sandbox. Returns only on failure.
pub type EnterSandbox = fn(Kind, &[String]) -> std::io::Result<std::convert::Infallible>;

pub fn main(env: Env, enter_sandbox: EnterSandbox) -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && args::asks_for_json(std::env::args_os()) => {
            let message = error.to_string().trim_start_matches("error: ").trim_end().to_owned();
            let report = Failure::new(Exit::Usage, message).into_report();
            return ExitCode::from(report.print(env.terminal, args::Format::Json) as u8);
        }
        Err(error) => error.exit(),
    };
    if let Command::Sandbox { pid, offline_in, argv } = &cli.command {
        let offline = offline_in.as_deref().map(|folder| Kind::Offline { folder });
        let Err(error) = enter_sandbox(offline.unwrap_or(Kind::ReadOnly { pid: *pid }), argv);
        env.terminal.tell(&format!("cannot set up a sandbox: {error}\n"));
        return ExitCode::from(sandbox::NOT_STARTED);
    }
    cli.color.set();
    let format = cli.output;
    let report = dispatch(env, cli).unwrap_or_else(Failure::into_report);
    ExitCode::from(report.print(env.terminal, format) as u8)
}

fn dispatch(env: Env, cli: Cli) -> Result<Report, Failure> {
    match &cli.command {
        Command::Edit { change, accepted, node, manifest } => {
            offline::edit(env, change, accepted, node, manifest)
        }
        Command::Plan { change, accepted, node, manifest: Some(manifest), exit_code } => {
            offline::plan(env, change, accepted, node, manifest, *exit_code)
        }
        Command::Recipes { name } => recipes::recipes(name.as_deref()),
        Command::Schema => Ok(recipes::schema()),
        Command::Completions { shell } => Ok(manual::completions(*shell)),
        Command::ManPages { directory } => manual::pages(directory),
        Command::Validate { files, set } => validate::validate(env, files, set),
        Command::Render(change) => change::render(env.fs, change),
        _ => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| Failure::new(Exit::Error, format!("cannot start: {error}")))
            .and_then(|runtime| {
                log_to_journal();
                let result = tokio::task::LocalSet::new().block_on(&runtime, on_master(env, cli));
                // A name lookup that hangs must not keep the process from ending.
                runtime.shutdown_background();
                result
            }),
    }
}

/// Runs a command for the simulator. Returns the exit code, the JSON, and the text plus any error.
#[cfg(test)]
pub async fn run_on_master(env: Env, words: &[String]) -> (u8, serde_json::Value, String) {
    let report = Box::pin(on_master(env, Cli::try_parse_from(words).unwrap())).await;
    report.unwrap_or_else(Failure::into_report).into_parts()
}

async fn on_master(env: Env, cli: Cli) -> Result<Report, Failure> {
    let master = || {
        require_root(env.fs)?;
        Ok(Master::new(env, detect::settings(env, &cli.config_dir).map_err(Failure::input)?))
    };
    match cli.command {
        Command::Plan { change, accepted, exit_code, .. } => {
            let request =
                RunRequest::Apply { set: change::load(env.fs, &change)?, prune: change.prune };
            let permits = args::SafetyArgs { accept: accepted.accept, ..Default::default() };
            plan::plan(&master()?, &request, &permits, exit_code).await
        }
        Command::Apply { change, options, verify_wait } => {
            let request =
                RunRequest::Apply { set: change::load(env.fs, &change)?, prune: change.prune };
            run::change(&master()?, request, options, verify_wait).await
        }
        Command::Revert { name, options } => {
            run::change(&master()?, RunRequest::Revert(name), options, None).await
        }
        Command::Recover(options) => run::recover(&master()?, options).await,
        Command::Health { wait, look } => Ok(health::health(&master()?, look.timeout, wait).await),
        Command::Doctor(look) => Ok(doctor::doctor(&master()?, look.timeout).await),
        Command::Etcd(command) => {
            etcd::etcd(env, command, &cli.config_dir, cli.output, master).await
        }
        Command::Cis { fix } => cis::cis(&master()?, fix).await,
        Command::Status { follow: false } => status::status(&master()?).await,
        Command::Status { follow: true } => status::follow(&master()?).await,
        Command::Rollout(args) => rollout::rollout(env, *args, master).await,
        Command::Rotate(command) => Box::pin(rotate::rotate(&master()?, *command)).await,
        Command::Certs { command } => {
            Box::pin(certs::certs(&master()?, command.map(|it| *it))).await
        }
        Command::Jobs(command) => jobs::jobs(&master()?, command).await,
        Command::Changes { name: None } => changes::list(&master()?).await,
        Command::Changes { name: Some(name) } => changes::print(&master()?, &name).await,
        Command::Drift { all } => drift::drift(&master()?, all).await,
        Command::Sync(args) => sync::sync(&master()?, *args).await,
        Command::Upgrade(command) => upgrade::upgrade(&master()?, command).await,
        Command::Bundle(BundleCommand::Create { node_name, node_address }) => {
            bundle::create(&master()?, node_name, node_address, cli.output).await
        }
        Command::Bundle(BundleCommand::Install) => {
            require_root(env.fs)?;
            bundle::install(env, &cli.config_dir)
        }
        Command::Export(command) => export::export(&master()?, command).await,
        Command::Agent => {
            require_root(env.fs)?;
            crate::agent::serve(env, cli.config_dir).await?;
            Ok(Report::new("Agent", serde_json::json!({}), String::new()))
        }
        Command::PrepareRemoval { wait } => {
            require_root(env.fs)?;
            removal::prepare(env, &cli.config_dir, wait).await
        }
        Command::History { run, all } => history::history(&master()?, run.as_deref(), all).await,
        Command::Records(command) => records::records(&master()?, command).await,
        Command::Lock(LockCommand::Status) => lock::status(&master()?).await,
        Command::Lock(LockCommand::Release { reason, fenced, yes, .. }) => {
            lock::release(&master()?, reason, fenced, yes).await
        }
        Command::Lock(LockCommand::Fence { node, reason, yes }) => {
            lock::fence(&master()?, &node, reason, yes).await
        }
        Command::Edit { .. }
        | Command::Validate { .. }
        | Command::Render(_)
        | Command::Recipes { .. }
        | Command::Schema
        | Command::Completions { .. }
        | Command::ManPages { .. }
        | Command::Sandbox { .. } => {
            unreachable!("these need no master")
        }
    }
}

fn require_root(fs: &dyn Fs) -> Result<(), Failure> {
    if fs.own_uid() != 0 {
        let hint = "`plan --manifest FILE`, `edit` and `validate` work as any user.";
        return Err(Failure::new(
            Exit::Usage,
            format!("this command needs root; use sudo\n{hint}"),
        ));
    }
    Ok(())
}

/// Logs to journald if it is available. Otherwise the progress on standard error is the only log.
fn log_to_journal() {
    if let Ok(journal) = tracing_journald::layer() {
        let ours = Targets::new().with_target("quorate", LevelFilter::DEBUG);
        let journal = journal
            .with_field_prefix(Some("QUORATE".into()))
            .with_syslog_identifier("quorate".into());
        tracing_subscriber::registry().with(journal.with_filter(ours)).init();
    }
}
