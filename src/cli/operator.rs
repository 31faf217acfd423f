//! The person at the other end: who they are, what they agree to, and their Ctrl-C.

use std::io::{self, IsTerminal};

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::failure::{Exit, Failure, say};
use super::output::tell;

pub fn name() -> String {
    let named =
        ["SUDO_USER", "LOGNAME", "USER"].into_iter().find_map(|name| std::env::var(name).ok());
    named.unwrap_or_else(|| "root".into())
}

/// Fails at once where the question could not be put later.
pub fn require_reachable(yes: bool) -> Result<(), Failure> {
    if yes || (io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Ok(());
    }
    Err(Failure::new(Exit::Usage, "there is no terminal to ask on; pass --yes to go ahead"))
}

pub struct Operator {
    yes: bool,
    pub cancelled: watch::Receiver<bool>,
}

impl Operator {
    /// From here on a hang-up is ignored, and one interrupt only asks the run to stop.
    pub fn attend(yes: bool) -> Result<Self, Failure> {
        require_reachable(yes)?;
        let listen = |kind| {
            signal(kind).map_err(|error| Failure::new(Exit::Error, format!("signals: {error}")))
        };
        // tokio's handler stays in place after the listener is dropped.
        drop(listen(SignalKind::hangup())?);
        let (mut interrupt, mut terminate) =
            (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        let (cancel, cancelled) = watch::channel(false);
        tokio::spawn(async move {
            let mut next =
                async || tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () };
            next().await;
            cancel.send_replace(true);
            tell(
                "\ninterrupted: a run that has touched this master goes on to a safe end; interrupt again to leave it\n",
            );
            next().await;
            tell(&say(
                Exit::NeedsPerson.word(),
                "the run was left where it stood\nRun `quorate recover` on this master.",
            ));
            std::process::exit(Exit::NeedsPerson as i32);
        });
        Ok(Self { yes, cancelled })
    }

    pub fn is_asked(&self) -> bool {
        !self.yes
    }

    pub async fn confirm(&self, question: &str) -> Result<(), Failure> {
        let agreed = self.yes || {
            tell(&format!("{question} [y/N] "));
            let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok());
            let answer = self.unless_cancelled(answer).await.and_then(Result::ok).flatten();
            answer
                .is_some_and(|answer| matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
        };
        if agreed {
            Ok(())
        } else {
            Err(Failure::new(Exit::Refused, "you did not agree\nNothing was changed."))
        }
    }

    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut cancelled = self.cancelled.clone();
        tokio::select! {
            result = work => Some(result),
            Ok(_) = cancelled.wait_for(|cancelled| *cancelled) => None,
        }
    }
}
