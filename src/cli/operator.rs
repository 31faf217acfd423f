//! Interaction with the operator: confirmation prompts and Ctrl-C.

use std::cell::Cell;
use std::rc::Rc;

use futures_util::StreamExt;
use tokio::sync::watch;

use super::failure::Failure;
use super::output::{Exit, format_error};
use crate::ports::{Env, Terminal};

/// Fails early if confirmation will be needed and there is no terminal to ask on.
pub fn require_terminal_or_yes(terminal: &dyn Terminal, yes: bool) -> Result<(), Failure> {
    if yes || terminal.is_interactive() {
        return Ok(());
    }
    Err(Failure::new(Exit::Usage, "there is no terminal to ask on; pass --yes to go ahead"))
}

pub struct Operator {
    env: Env,
    yes: bool,
    pub cancelled: watch::Receiver<bool>,
    /// Whether the agent, rather than this process, is executing the run.
    delegated: Rc<Cell<bool>>,
}

impl Operator {
    /// Installs signal handlers: SIGHUP is ignored, the first interrupt asks the run to stop, and
    /// the second exits.
    pub fn new(env: Env, yes: bool) -> Result<Self, Failure> {
        Self::with_advice(
            env,
            yes,
            "the run was left unfinished\nRun `quorate recover` on this master.",
        )
    }

    /// For work on etcd's members, which is no run.
    pub fn for_procedure(env: Env, yes: bool) -> Result<Self, Failure> {
        Self::with_advice(env, yes, "the command was left unfinished\nRun it again on this master.")
    }

    fn with_advice(env: Env, yes: bool, if_unfinished: &'static str) -> Result<Self, Failure> {
        require_terminal_or_yes(env.terminal, yes)?;
        let interrupts = env.terminal.interrupts();
        let mut interrupts = interrupts.map_err(|error| {
            Failure::new(Exit::Error, format!("cannot install signal handlers: {error}"))
        })?;
        let (cancel, cancelled) = watch::channel(false);
        let delegated = Rc::new(Cell::new(false));
        let is_delegated = delegated.clone();
        tokio::task::spawn_local(async move {
            interrupts.next().await;
            cancel.send_replace(true);
            env.terminal.tell(
                "\ninterrupted: a run that has started changing this master continues until it is \
                 safe to stop; interrupt again to exit now\n",
            );
            interrupts.next().await;
            let (exit, message) = match is_delegated.get() {
                true => (
                    Exit::Error,
                    "the agent carries on with the run\nSee `quorate status --follow`.",
                ),
                false => (Exit::NeedsPerson, if_unfinished),
            };
            env.terminal.tell(&format_error(exit.error_prefix(), message));
            std::process::exit(exit as i32);
        });
        Ok(Self { env, yes, cancelled, delegated })
    }

    pub fn mark_delegated_to_agent(&self) {
        self.delegated.set(true);
    }

    pub fn asks_for_confirmation(&self) -> bool {
        !self.yes
    }

    pub async fn confirm(&self, question: &str) -> Result<(), Failure> {
        let mut cancelled = self.cancelled.clone();
        tokio::select! {
            biased;
            answer = ask(self.env.terminal, self.yes, question) => answer,
            Ok(_) = cancelled.wait_for(|cancelled| *cancelled) => Err(declined()),
        }
    }
}

/// Asks for confirmation without installing a Ctrl-C handler.
pub async fn ask(terminal: &dyn Terminal, yes: bool, question: &str) -> Result<(), Failure> {
    if yes {
        return Ok(());
    }
    terminal.tell(&format!("{question} [y/N] "));
    let answer = terminal.read_line().await.unwrap_or_default().trim().to_lowercase();
    if matches!(answer.as_str(), "y" | "yes") { Ok(()) } else { Err(declined()) }
}

fn declined() -> Failure {
    Failure::new(Exit::Refused, "you did not agree\nNothing was changed.")
}
