//! Checks the names that a change removes against the component's `--help`, to catch typos.

use crate::change::Component;
use crate::checks::{Check, similar_setting};
use crate::host::{process, sandbox};
use crate::plan::Plan;
use crate::ports::Env;
use crate::protocol::run::event::RunOptions;

/// These checks also run for an empty plan, because a mistyped removal produces one.
pub async fn checks(env: Env, plan: &Plan, options: &RunOptions) -> Vec<Check> {
    let mut checks = Vec::new();
    for misses in plan.near_misses.chunk_by(|a, b| a.component == b.component) {
        let help = help(env, misses[0].component).await.unwrap_or_default();
        let judged = misses.iter().filter_map(|miss| similar_setting::check(miss, &help));
        checks.extend(judged.map(|check| options.apply_accepted_guards(check)));
    }
    checks
}

async fn help(env: Env, component: Component) -> Option<String> {
    let process = process::components(env).into_iter().find(|p| p.component == component)?;
    Some(sandbox::run(&process, &["--help".into()]).await.ok()?.output)
}
