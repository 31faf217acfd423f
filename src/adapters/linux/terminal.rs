//! Standard input, standard error and signals.

use std::io::{self, IsTerminal, Write};

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use tokio::signal::unix::{SignalKind, signal};

use super::Linux;
use crate::ports::Terminal;

#[async_trait(?Send)]
impl Terminal for Linux {
    fn user(&self) -> String {
        let mut names = ["SUDO_USER", "LOGNAME", "USER"].into_iter();
        names.find_map(|name| std::env::var(name).ok()).unwrap_or_else(|| "root".into())
    }

    fn tell(&self, text: &str) {
        let _ = anstream::stderr().write_all(text.as_bytes());
    }

    fn is_interactive(&self) -> bool {
        io::stdin().is_terminal() && io::stderr().is_terminal()
    }

    fn can_redraw(&self) -> bool {
        io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb")
    }

    async fn read_line(&self) -> Option<String> {
        tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok()).await.ok()?
    }

    fn interrupts(&self) -> io::Result<LocalBoxStream<'static, ()>> {
        // tokio's handler stays in place after the listener is dropped.
        drop(signal(SignalKind::hangup())?);
        let listen = |kind| signal(kind).map(|mut it| stream::poll_fn(move |cx| it.poll_recv(cx)));
        let both =
            stream::select(listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        Ok(both.boxed_local())
    }
}
