//! The person at the other end: who they are, what they agree to, and their Ctrl-C.

use std::cell::Cell;
use std::rc::Rc;

use futures_util::StreamExt;
use tokio::sync::watch;

use super::failure::Failure;
use super::output::{Exit, say};
use crate::ports::{Env, Terminal};

/// Fails at once where the question could not be put later.
pub fn require_reachable(terminal: &dyn Terminal, yes: bool) -> Result<(), Failure> {
    if yes || terminal.is_interactive() {
        return Ok(());
    }
    Err(Failure::new(Exit::Usage, "there is no terminal to ask on; pass --yes to go ahead"))
}

pub struct Operator {
    env: Env,
    yes: bool,
    pub cancelled: watch::Receiver<bool>,
    /// The run is in the agent's hands.
    delegated: Rc<Cell<bool>>,
}

impl Operator {
    /// From here on a hang-up is ignored, and one interrupt only asks the run to stop.
    pub fn attend(env: Env, yes: bool) -> Result<Self, Failure> {
        require_reachable(env.terminal, yes)?;
        let interrupts = env.terminal.interrupts();
        let mut interrupts =
            interrupts.map_err(|error| Failure::new(Exit::Error, format!("signals: {error}")))?;
        let (cancel, cancelled) = watch::channel(false);
        let delegated = Rc::new(Cell::new(false));
        let is_delegated = delegated.clone();
        tokio::task::spawn_local(async move {
            interrupts.next().await;
            cancel.send_replace(true);
            env.terminal.tell(
                "\ninterrupted: a run that has touched this master goes on to a safe \
                 end; interrupt again to leave it\n",
            );
            interrupts.next().await;
            let (exit, message) = match is_delegated.get() {
                true => (
                    Exit::Error,
                    "the agent carries on with the run\nSee `quorate status --follow`.",
                ),
                false => (
                    Exit::NeedsPerson,
                    "the run was left where it stood\nRun `quorate recover` on this master.",
                ),
            };
            env.terminal.tell(&say(exit.word(), message));
            std::process::exit(exit as i32);
        });
        Ok(Self { env, yes, cancelled, delegated })
    }

    pub fn delegate(&self) {
        self.delegated.set(true);
    }

    pub fn is_asked(&self) -> bool {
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

/// Leaves Ctrl-C as it is.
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
