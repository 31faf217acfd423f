//! `plan` on a master: the diff, the steps and the checks.

use serde_json::json;

use super::args::SafetyArgs;
use super::failure::Failure;
use super::output::{BOLD, Exit, Report, WARNING, check_lines, paint, paint_diff};
use super::request::RunRequest;
use crate::engine::steps::ManifestRemovalRule;
use crate::engine::verify_list;
use crate::journal::run::Run;
use crate::list;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::operations::review::Review;
use crate::plan::{Plan, Stage, mask};
use crate::ports::Env;
use crate::profile::Profile;
use crate::protocol::run::event::RunOptions;
use crate::targets::{self, Restart};

pub async fn review(
    master: &Master,
    request: &RunRequest,
    permits: &SafetyArgs,
    open: Option<&Run>,
) -> Result<Review, Failure> {
    let options = RunOptions {
        expect: permits.expect.clone(),
        accept: permits.accept.iter().copied().collect(),
        allow_outage: permits.allow_outage,
        break_glass: permits.reason.clone().filter(|_| permits.break_glass),
        reason: permits.reason.clone(),
        ..RunOptions::default()
    };
    Ok(Review::new(master, request.goal(master).await?, options, permits.retry, open).await?)
}

pub async fn plan(
    master: &Master,
    request: &RunRequest,
    permits: &SafetyArgs,
    exit_code: bool,
) -> Result<Report, Failure> {
    let review = review(master, request, permits, master.store.open_run()?.as_ref()).await?;
    let report = Report::new("Plan", review.json(master), review.text(master));
    Ok(match review.refusal().map(Failure::from) {
        Some(failure) => report.with_error(failure.exit, failure.message),
        None if exit_code && !review.proposal.plan.is_empty() => report.with_exit(Exit::Pending),
        None => report,
    })
}

impl Review {
    pub fn json(&self, master: &Master) -> serde_json::Value {
        let Proposal { plan, digest, version } = &self.proposal;
        let diffs = plan.masked_diffs().into_iter();
        let files: Vec<_> = diffs.map(|(path, diff)| json!({"path": path, "diff": diff})).collect();
        json!({
            "node": master.settings.node,
            "profile": master.profile().name,
            "kubernetes": version.as_ref().map(ToString::to_string),
            "action": self.goal.action(),
            "change": self.goal.name(),
            "changed": !plan.is_empty(),
            "files": files,
            "restarts": plan.restarts,
            "disrupts": plan.disrupts,
            "disruption": plan.disruption(),
            "reasons": plan.reasons,
            "steps": self.steps(master),
            "notes": notes(master, plan),
            "checks": self.checks,
            "digest": digest,
        })
    }

    pub fn text(&self, master: &Master) -> String {
        let Proposal { plan, digest, version } = &self.proposal;
        let (title, node) = (self.goal.title(), &master.settings.node);
        let heading = |title: &str| format!("\n{}\n", paint(BOLD, title));
        let checks: String = self.checks.iter().map(check_lines).collect();
        if plan.is_empty() && self.refusal().is_some() {
            return format!("{title} would change nothing on {node}\n{checks}");
        }
        if plan.is_empty() {
            return format!(
                "nothing to do: on {node}, the file and the running process already \
                 match {title}\n{checks}"
            );
        }
        let version = version.as_ref().map_or("unknown".into(), ToString::to_string);
        let mut text = format!(
            "{} on {node} ({}, Kubernetes {version})\n",
            paint(BOLD, title),
            master.profile().name
        );
        let diffs = plan.masked_diffs();
        text.extend(diffs.iter().map(|(_, diff)| format!("\n{}", paint_diff(diff))));
        if diffs.is_empty() {
            text += &match &plan.restarts - &plan.forced_restarts {
                stale if stale.is_empty() => "\nNo file changes.\n".into(),
                stale => format!(
                    "\nThe file already matches, but no process of {} runs with it.\n",
                    list(stale)
                ),
            };
        }
        text += &heading("Steps");
        for (index, step) in self.steps(master).iter().enumerate() {
            text += &format!("  {}. {step}\n", index + 1);
        }
        let disrupted =
            if plan.disrupts.is_empty() { "nothing".into() } else { list(&plan.disrupts) };
        text += &format!("{}  {disrupted} on {node}\n", heading("Disrupts"));
        text += &format!("  It takes {}:\n", plan.disruption());
        text.extend(plan.reasons.iter().map(|reason| format!("    {reason}\n")));
        for note in notes(master, plan) {
            text += &format!("  {}\n", paint(WARNING, note));
        }
        format!("{text}{}{checks}\nPlan digest: {digest}\n", heading("Checks"))
    }

    fn steps(&self, master: &Master) -> Vec<String> {
        let (plan, profile) = (&self.proposal.plan, master.profile());
        if plan.is_empty() {
            return Vec::new();
        }
        let (units, outcomes) = (profile.agents_to_stop(&plan.disrupts), self.goal.outcomes());
        let drains = self.goal.drains(plan);
        let stops_first = self.stops_apiserver_first(master.env, profile);
        let opening = [
            Some("take the cluster's lock, then plan and check again".into()),
            master.wants_snapshot(plan).then(|| "save and verify a snapshot of etcd".into()),
            (!units.is_empty()).then(|| format!("stop {}", list(units))),
            drains.then(|| "cordon the node and evict its pods, within their budgets".into()),
            self.leaves_load_balancer.then(|| "take this master out of the balancer".into()),
            stops_first.then(|| "stop kube-apiserver until its etcd member is replaced".into()),
        ];
        let permissions = list(plan.permissions.iter().map(|edit| edit.path.display()));
        let permissions =
            (!permissions.is_empty()).then(|| format!("change the permissions of {permissions}"));
        let reloads = plan.reloads.iter().map(|file| {
            Some(format!(
                "prove that kube-apiserver has loaded {}, or restore it at once",
                file.path.display()
            ))
        });
        let stages = plan.stages.iter().flat_map(|stage| stage_steps(master, plan, stage));
        let closing = [
            drains.then(|| "once the node is Ready, leave its cordon as it was".into()),
            (!units.is_empty())
                .then(|| "restore the host agents, and wait for their report".into()),
            self.leaves_load_balancer.then(|| "put this master back into the balancer".into()),
            Some("verify the node and quorum, then release the lock".into()),
            (!outcomes.is_empty()).then(|| {
                format!(
                    "on the last master, see that {}",
                    list(outcomes.iter().copied().map(verify_list::title))
                )
            }),
        ];
        opening
            .into_iter()
            .chain([permissions])
            .chain(stages)
            .chain(reloads)
            .chain(closing)
            .flatten()
            .collect()
    }

    fn stops_apiserver_first(&self, env: Env, profile: &Profile) -> bool {
        let plan = &self.proposal.plan;
        let rule = ManifestRemovalRule { profile, policy: self.policy };
        plan.stages.iter().any(|stage| {
            let edits = plan.files.iter().filter(|file| stage.paths.contains(&file.path));
            rule.apiserver_to_stop_first(env, &Vec::from_iter(edits.cloned()), &plan.restarts)
                .is_some()
        })
    }
}

fn stage_steps(master: &Master, plan: &Plan, stage: &Stage) -> [Option<String>; 3] {
    let manifests = plan.files.iter().map(|file| &file.path).filter(|p| stage.paths.contains(*p));
    let side = plan.side_files.iter().map(|file| &file.path).filter(|p| stage.paths.contains(*p));
    let rewritten = manifests.clone().next().is_some();
    let paths = list(manifests.chain(side).map(|path| path.display()));
    let expects = plan.expects.iter().filter(|e| stage.restarts.contains(&e.component));
    let settings =
        list(expects.filter(|e| e.after != e.before || !rewritten).map(|e| match &e.after {
            Some(values) if e.setting.field().is_some() && !values.is_empty() => {
                e.setting.to_string()
            }
            Some(values) => {
                format!("{} {}", e.setting, mask::values(&e.setting.to_string(), values))
            }
            None => format!("{} as rendered", e.setting),
        }));
    let (restarts, settle) = (list(&stage.restarts), master.settings.timeouts.settle);
    let proof = format!("stays healthy for {}", humantime::format_duration(settle));
    let write = (!paths.is_empty()).then(|| format!("back up and write {paths}"));
    let Some(&first) = stage.restarts.first() else { return [write, None, None] };
    let (profile, service) = (master.profile(), plan.services.get(&first));
    [
        write,
        Some(match (targets::of(profile, first, service.is_some()).restart(profile), service) {
            (Restart::Command(restart), _) => format!("run {}", restart.command.join(" ")),
            (Restart::Unit, Some(it)) if it.state_files.is_empty() => {
                format!("restart {}", it.unit)
            }
            (Restart::Unit, Some(it)) => {
                let files = list(it.state_files.iter().map(|path| path.display()));
                format!("stop {}, delete {files}, and start it", it.unit)
            }
            _ if rewritten || stage.restarts.is_disjoint(&plan.forced_restarts) => {
                "let the kubelet replace the pod".into()
            }
            _ => format!("stop {restarts}, for the kubelet to start again"),
        }),
        Some(match settings.is_empty() {
            true => format!("prove that a new process of {restarts} {proof}"),
            false => format!("prove that {restarts} {proof} with {settings}"),
        }),
    ]
}

fn notes<'a>(master: &'a Master, plan: &Plan) -> &'a [String] {
    master
        .profile()
        .restart
        .as_ref()
        .filter(|_| plan.restarts.len() > plan.services.len())
        .map_or(&[], |restart| &restart.notes)
}
