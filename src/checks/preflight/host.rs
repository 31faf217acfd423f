//! Checks of this host, for faults that would otherwise show only once the node is already down.

use std::path::Path;

use crate::cause;
use crate::change::Component;
use crate::checks::{Check, CheckId, Verdict};
use crate::host::agents::Report;
use crate::host::{Error, detect, process};
use crate::manifest::ProbeAction;
use crate::observe::master::Master;
use crate::plan::Plan;
use crate::ports::fs::Access;
use crate::ports::units::UnitState;
use crate::ports::{Env, Fs, Processes};
use crate::profile::Profile;
use crate::protocol::run::event::RunOptions;

/// The states of the host agents that do not block this run.
#[derive(Clone, Copy)]
struct Tolerated {
    /// The change that is being rolled back may be what keeps them busy. The step that stops them
    /// waits.
    busy: bool,
    /// The run may be the repair. Otherwise the fault is elsewhere, and would fail its verification.
    unhealthy: bool,
}

pub async fn checks(master: &Master, plan: &Plan, options: &RunOptions) -> Vec<Check> {
    let mut checks = check_components(master, plan).await;
    checks.extend(check_writable(master.env.fs, plan));
    // Rendering may supply what a template lacks.
    if master.profile().template.is_none() {
        let faults = plan.intended.values().flat_map(|intended| intended.pod.validation_errors());
        checks.extend(faults.map(|fault| {
            Check::new(CheckId::Pod, Verdict::Fail, format!("the pod is not valid: {fault}"))
        }));
    }
    let is_broken = |check: &Check| check.id == CheckId::Node && check.verdict != Verdict::Pass;
    let tolerated =
        Tolerated { busy: options.rolling_back, unhealthy: checks.iter().any(is_broken) };
    match check_units(master.env, master.profile(), plan, tolerated).await {
        Ok(found) => checks.extend(found),
        Err(error) => checks.push(Check::new(CheckId::Host, Verdict::Fail, cause::chain(&error))),
    }
    checks
}

/// kubeadm rewrites the manifests and restarts the components without taking quorate's lock.
pub fn check_kubeadm_running(processes: &dyn Processes) -> Option<Check> {
    let check = Check::new(CheckId::Kubeadm, Verdict::Unknown, "kubeadm is running on this master");
    process::is_running(processes, "kubeadm").then(|| check.next("Let it finish, on every master."))
}

async fn check_components(master: &Master, plan: &Plan) -> Vec<Check> {
    let node = master.node().await;
    let (mut broken, mut unprobed) = (Vec::new(), Vec::new());
    for component in node.components() {
        let status = node.component_status(component).await;
        broken.extend(status.health.err().map(|reason| format!("{component}: {reason}")));
    }
    // A template's ports may be placeholders.
    let rendered = |c| {
        node.live_manifests
            .find(c)
            .map(|(_, container)| container)
            .filter(|_| master.profile().template.is_some())
    };
    for container in plan.intended.iter().filter_map(|(c, i)| rendered(*c).or(i.pod.container(*c)))
    {
        let other =
            container.probes.iter().filter(|probe| matches!(probe.action, ProbeAction::Other));
        unprobed
            .extend(other.map(|probe| format!("the {} probe of {}", probe.kind, container.name)));
    }
    let mut checks = vec![match broken.len() {
        0 => Check::new(CheckId::Node, Verdict::Pass, "every component here works"),
        _ => Check::new(CheckId::Node, Verdict::Warn, "this master is already unhealthy")
            .evidence(broken),
    }];
    if !node.live_manifests.unreadable.is_empty() {
        let summary = "the kubelet reads files here that are not pods, or not valid ones";
        checks.push(
            Check::new(CheckId::Manifests, Verdict::Warn, summary)
                .evidence(node.live_manifests.unreadable),
        );
    }
    if !unprobed.is_empty() {
        let summary = "only HTTP and TCP probes are run; for the others, the health endpoint is checked instead";
        checks.push(Check::new(CheckId::Probes, Verdict::Warn, summary).evidence(unprobed));
    }
    checks
}

fn check_writable(fs: &dyn Fs, plan: &Plan) -> Option<Check> {
    let paths =
        plan.files.iter().map(|file| &file.path).chain(plan.side_files.iter().map(|f| &f.path));
    paths.into_iter().find_map(|path| {
        let directory = path.ancestors().skip(1).find(|directory| fs.exists(directory))?;
        let error = fs.access(directory, Access::Write).err()?;
        let summary = format!("cannot write in {}: {}", directory.display(), cause::root(&error));
        Some(Check::new(CheckId::Files, Verdict::Fail, summary))
    })
}

async fn check_units(
    env: Env,
    profile: &Profile,
    plan: &Plan,
    tolerated: Tolerated,
) -> Result<Vec<Check>, Error> {
    let mut checks = Vec::new();
    let is_pod = |component| !plan.services.contains_key(component);
    let stops_pods =
        plan.restarts.iter().any(is_pod) || plan.services.is_empty() && !plan.disrupts.is_empty();
    // A kubelet that is down may be what the plan repairs first.
    if stops_pods && !profile.etcd_only && is_pod(&Component::Kubelet) {
        checks.push(check_restart(env, profile).await?);
    }
    if !profile.agents.units.is_empty() {
        checks.push(check_host_agents(env, profile, tolerated).await?);
    }
    Ok(checks)
}

async fn check_restart(env: Env, profile: &Profile) -> Result<Check, Error> {
    let check = |verdict, summary: String| Check::new(CheckId::Restart, verdict, summary);
    let Some(restart) = &profile.restart else {
        let kubelet = &profile.kubelet;
        return Ok(match env.units.state(kubelet).await? {
            UnitState::Running => check(Verdict::Pass, format!("{kubelet} runs")),
            _ => {
                check(Verdict::Fail, format!("{kubelet} is not running, so nothing would restart"))
                    .next("Start it, then run this again.")
            }
        });
    };
    let programs = restart
        .command
        .first()
        .into_iter()
        .chain(profile.agents.check.iter().flat_map(|c| c.first()));
    for program in programs {
        if let Err(error) = env.fs.access(Path::new(program), Access::Execute) {
            return Ok(check(
                Verdict::Fail,
                format!("cannot run {program}: {}", cause::root(&error)),
            ));
        }
    }
    if let Some(variable) = &restart.refuses_swap_unless
        && detect::swap_is_on(env.fs)?
        && detect::environment(env.fs, &profile.environment)?.value(variable) != Some("true")
    {
        let summary = "swap is on, so the restart would fail after taking the node down".into();
        return Ok(
            check(Verdict::Fail, summary).next(format!("Turn swap off, or set {variable}=true."))
        );
    }
    Ok(check(Verdict::Pass, format!("`{}` can run", restart.command.join(" "))))
}

async fn check_host_agents(
    env: Env,
    profile: &Profile,
    tolerated: Tolerated,
) -> Result<Check, Error> {
    let check = |verdict, summary: String| Check::new(CheckId::Agents, verdict, summary);
    let mut running = Vec::new();
    for unit in &profile.agents.units {
        if env.units.state(unit).await? == UnitState::Running {
            running.push(unit.as_str());
        }
    }
    if running.is_empty() {
        return Ok(check(Verdict::Pass, "none is running".into()));
    }
    if let Some(rules) = &profile.agents.status {
        let report = match Report::read(env.fs, rules) {
            Ok(report) => report,
            Err(reason) => return Ok(check(Verdict::Unknown, reason)),
        };
        let busy = report.busy_reason().filter(|_| running.contains(&rules.writer.as_str()));
        if let Some(reason) = busy.as_ref().filter(|_| !tolerated.busy) {
            let summary = format!("{} is busy and must not be stopped", rules.writer);
            return Ok(check(Verdict::Unknown, summary)
                .evidence([reason.clone()])
                .next("Wait for it to finish."));
        }
        if let Some(reason) =
            report.environment_mismatch(&detect::environment(env.fs, &profile.environment)?)
        {
            let summary =
                format!("{} would rebuild this node when it is started again", rules.writer);
            return Ok(check(Verdict::Unknown, summary)
                .evidence([reason])
                .next("Wait for it to converge."));
        }
        if let Err(reason) = report.ready_since(0)
            && !tolerated.unhealthy
            && busy.is_none()
            && running.contains(&rules.writer.as_str())
        {
            let summary = format!("{} does not report a healthy node", rules.writer);
            return Ok(check(Verdict::Unknown, summary).evidence([reason]).next("Fix that first."));
        }
    }
    Ok(check(Verdict::Pass, format!("{} can be stopped", running.join(" and "))))
}
