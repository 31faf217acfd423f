//! A `quorate` command on a simulated master.

use std::time::Duration;

use serde_json::Value;
use tokio::task::JoinHandle;

use super::process;
use crate::adapters::sim::{Port, with};

/// What a command printed, and its exit code.
#[derive(Debug, Clone)]
pub struct Output {
    pub exit: u8,
    pub json: Value,
    /// Standard output in its text form, and then standard error.
    pub text: String,
}

pub struct Command {
    pub port: Port,
    task: JoinHandle<Option<Output>>,
}

impl Command {
    /// `line` has the arguments, with a space between them and `~` for a space inside one.
    pub fn start(master: usize, line: &str) -> Self {
        let port = Port::start(master, line.split(' ').next().unwrap());
        with(|world| {
            world.note(master, format_args!("$ quorate {line}"));
            world.programs[port.0].is_alive = world.masters[master].is_up;
        });
        let words = ["quorate"].into_iter().chain(line.split(' '));
        let words = Vec::from_iter(words.map(|word| word.replace('~', " ")));
        let main = async move {
            let (exit, json, text) = crate::cli::run_on_master(port.env(), &words).await;
            let error = json["error"].as_str().unwrap_or_default();
            let stderr = with(|world| {
                world.note(master, format_args!("`{}` exits {exit}: {error}", words[1]));
                world.programs[port.0].stderr.clone()
            });
            let text = anstream::adapter::strip_str(&format!("{text}{stderr}")).to_string();
            Output { exit, json, text }
        };
        Self { port, task: process::spawn(port, main) }
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// `None` if it was killed.
    pub async fn output(self) -> Option<Output> {
        self.task.await.ok()?
    }

    /// As one Ctrl-C.
    pub fn interrupt(&self) {
        with(|world| world.programs[self.port.0].interrupts.iter().for_each(|it| _ = it.send(())));
    }

    pub fn kill(&self) {
        with(|world| world.kill(self.port.0));
    }

    /// As SIGSTOP, with a SIGCONT after `time`.
    pub fn pause_for(&self, time: Duration) {
        with(|world| world.programs[self.port.0].paused_until = world.now() + time);
    }
}
