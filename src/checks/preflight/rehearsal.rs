//! Refusing arguments that a component would not start with, before anything restarts.

use crate::change::{Component, Flags};
use crate::checks::{Check, CheckId, Verdict, rehearsal};
use crate::host::process::Process;
use crate::host::sandbox::{self, ProgramOutput};
use crate::host::{logs, runtime};
use crate::plan::Intended;
use crate::ports::Env;
use crate::spelling;

/// The binary that will get the arguments.
pub enum Binary<'a> {
    Running(&'a Process),
    InImage { image: &'a str, launcher: Vec<String> },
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
            Self::InImage { image, launcher } => {
                runtime::run_once(env, image, &launcher[0], &[&launcher[1..], args].concat(), None)
                    .await
            }
        }
    }
}

pub async fn check(
    env: Env,
    component: Component,
    intended: &Intended,
    process: Option<&Process>,
) -> Check {
    let running =
        process.map_or_else(|| intended.old_pod.flags(component), |it| Flags::parse(&it.args));
    let asked = match Binary::in_new_image(component, intended).or(process.map(Binary::Running)) {
        Some(binary) => {
            rehearse_arguments(env, component, &binary, &running, &intended.flags).await
        }
        None => Err("it is not running, so its binary cannot be reached".into()),
    };
    asked.unwrap_or_else(|reason| {
        let summary = format!("the new arguments of {component} could not be rehearsed");
        Check::new(CheckId::Rehearsal, Verdict::Warn, summary).evidence([reason])
    })
}

async fn rehearse_arguments(
    env: Env,
    component: Component,
    binary: &Binary<'_>,
    running: &Flags,
    intended: &Flags,
) -> Result<Check, String> {
    let check = |verdict, summary: String| Check::new(CheckId::Rehearsal, verdict, summary);
    let help = async || binary.run(env, &["--help".into()]).await.map(|answer| answer.output);
    let complaint =
        |output: &str| logs::error_line(&output.lines().collect::<Vec<_>>()).unwrap_or_default();
    let is_new = matches!(binary, Binary::InImage { .. });

    let answer = binary.run(env, &rehearsal::command_line(intended, running)).await?;
    if !answer.succeeded {
        // The current arguments are known to be good. If they are rejected too, the rehearsal
        // itself is at fault.
        if !is_new && !rehearsal::names_what_is_new(&complaint(&answer.output), running) {
            let control = binary.run(env, &rehearsal::command_line(running, running)).await?;
            if !control.succeeded {
                let complaint = complaint(&control.output);
                return Err(format!("it rejects its current arguments too: {complaint}"));
            }
        }
        let complaint = complaint(&answer.output);
        let near = rehearsal::suggestion(&complaint, &help().await.unwrap_or_default());
        let rejected = check(
            Verdict::Fail,
            match is_new {
                true => format!("{component} would not start from the new image"),
                false => format!("{component} rejects its new arguments"),
            },
        );
        return Ok(Check { next: near.map(did_you_mean), ..rejected.evidence([complaint]) });
    }

    // The apiserver looks its plugins up only after it has handled --version.
    let in_use: Vec<_> = rehearsal::plugins_named(running).filter(|_| !is_new).collect();
    let added: Vec<_> =
        rehearsal::plugins_named(intended).filter(|name| !in_use.contains(name)).collect();
    if !added.is_empty() {
        let help = help().await?;
        let known = rehearsal::plugins(&help).ok_or("its help lists no admission plugins")?;
        if let Some(unknown) = added.into_iter().find(|name| !known.contains(name)) {
            let next = spelling::nearest(unknown, known).map(did_you_mean);
            return Ok(Check {
                next,
                ..check(Verdict::Fail, format!("{component} has no admission plugin {unknown}"))
            });
        }
    }
    Ok(check(Verdict::Pass, format!("{component} accepts its new arguments")))
}

fn did_you_mean(name: impl std::fmt::Display) -> String {
    format!("Did you mean {name}?")
}
