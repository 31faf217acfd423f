//! Asking a component's binary whether it would start, before anything restarts.

pub mod answers;

use std::path::Path;

use crate::change::{Component, Flags};
use crate::host::process::Process;
use crate::host::sandbox::{self, ProgramOutput};
use crate::host::{logs, runtime};
use crate::observe::local::Node;
use crate::plan::Intended;
use crate::ports::Env;
use crate::spelling;

#[derive(Debug, PartialEq)]
pub enum Rehearsal {
    Accepted,
    Rejected { summary: String, complaint: Option<String>, suggestion: Option<String> },
}

/// The binary that will get the arguments.
pub enum Binary<'a> {
    Running(&'a Process),
    InImage { image: &'a str, launcher: Vec<String> },
    OnHost(&'a Path),
}

impl<'a> Binary<'a> {
    pub fn in_new_image(component: Component, intended: &'a Intended) -> Option<Self> {
        let launcher = intended.pod.container(component)?.launcher();
        let launcher = launcher.unwrap_or_else(|| vec![component.name().into()]);
        Some(Self::InImage { image: intended.images(component)?.1, launcher })
    }

    /// Runs the binary with `args`. The error says why it could not be run.
    pub async fn run(&self, env: Env, args: &[String]) -> Result<ProgramOutput, String> {
        match self {
            Self::Running(process) => sandbox::run(process, args).await,
            Self::OnHost(program) => sandbox::run_program(env.exec, program, args, "").await,
            Self::InImage { image, launcher } => {
                runtime::run_once(env, image, &launcher[0], &[&launcher[1..], args].concat(), None)
                    .await
            }
        }
    }
}

pub(super) async fn of_pod(
    node: &Node,
    component: Component,
    intended: &Intended,
) -> Result<Rehearsal, String> {
    let process = node.processes.iter().find(|process| process.component == component);
    let running =
        process.map_or_else(|| intended.old_pod.flags(component), |it| Flags::parse(&it.args));
    let binary = Binary::in_new_image(component, intended).or(process.map(Binary::Running));
    let binary = binary.ok_or("it is not running, so its binary cannot be reached")?;
    of_arguments(node.env, component, &binary, &running, &intended.flags).await
}

pub(super) async fn of_arguments(
    env: Env,
    component: Component,
    binary: &Binary<'_>,
    running: &Flags,
    intended: &Flags,
) -> Result<Rehearsal, String> {
    let help = async || binary.run(env, &["--help".into()]).await.map(|answer| answer.output);
    let complaint =
        |output: &str| logs::error_line(&output.lines().collect::<Vec<_>>()).unwrap_or_default();
    let is_new = matches!(binary, Binary::InImage { .. });

    let answer = binary.run(env, &answers::command_line(intended, running)).await?;
    if !answer.succeeded {
        // The current arguments are known to be good. If they are rejected too, the rehearsal
        // itself is at fault.
        if !is_new && !answers::names_what_is_new(&complaint(&answer.output), running) {
            let control = binary.run(env, &answers::command_line(running, running)).await?;
            if !control.succeeded {
                let complaint = complaint(&control.output);
                return Err(format!("it rejects its current arguments too: {complaint}"));
            }
        }
        let complaint = complaint(&answer.output);
        let suggestion = answers::suggestion(&complaint, &help().await.unwrap_or_default());
        let summary = match is_new {
            true => format!("{component} would not start from the new image"),
            false => format!("{component} rejects its new arguments"),
        };
        return Ok(Rehearsal::Rejected { summary, complaint: Some(complaint), suggestion });
    }

    // The apiserver looks its plugins up only after it has handled --version.
    let in_use: Vec<_> = answers::plugins_named(running).filter(|_| !is_new).collect();
    let added: Vec<_> =
        answers::plugins_named(intended).filter(|name| !in_use.contains(name)).collect();
    if !added.is_empty() {
        let help = help().await?;
        let known = answers::plugins(&help).ok_or("its help lists no admission plugins")?;
        if let Some(unknown) = added.into_iter().find(|name| !known.contains(name)) {
            let summary = format!("{component} has no admission plugin {unknown}");
            let suggestion = spelling::nearest(unknown, known).map(Into::into);
            return Ok(Rehearsal::Rejected { summary, complaint: None, suggestion });
        }
    }
    Ok(Rehearsal::Accepted)
}
