//! Planning on a live master: gathering the facts, and the plan that they lead to.

use std::sync::Arc;

use futures_util::future::join_all;

use super::certificates;
use super::event::{Cause, Consent, Fault};
use super::goal::{Goal, Work};
use super::master::Master;
use super::preflight::image;
use crate::cause;
use crate::change::{Component, parse_version};
use crate::health::local::Node;
use crate::host::manifests::{self, Manifests};
use crate::host::process::Process;
use crate::host::{files, runtime};
use crate::plan::{self, Facts, Origin, Plan, Running};

pub struct Proposal {
    pub plan: Plan,
    pub digest: String,
    pub version: Option<semver::Version>,
}

pub fn refused(error: &(dyn std::error::Error + 'static)) -> Fault {
    Fault::new(Cause::Refused, cause::chain(error))
}

pub async fn facts(master: &Master) -> Result<Facts, Fault> {
    let (profile, node) = (master.profile(), master.node().await);
    let editable = Manifests::editable(master.env.fs, profile).map_err(|error| refused(&error))?;
    Ok(Facts {
        appended: manifests::appended(master.env.fs, profile, &editable, &node.live)?,
        sources: editable.sources,
        unreadable: editable.unreadable,
        version: running_version(&node).await,
        node: master.values(&node),
        running: join_all(node.processes.iter().map(|process| running(process, &node.live))).await,
        live: node.live.sources.into_iter().map(|source| source.pod).collect(),
        disk: Arc::new(master.folders()),
    })
}

/// A run that is no part of a rollout goes ahead without the cluster's record, if it has to.
pub async fn propose(master: &Master, goal: &Goal, is_local: bool) -> Result<Proposal, Fault> {
    let (profile, facts) = (master.profile(), facts(master).await?);
    let version = facts.version.clone().ok();
    let plan = match goal {
        Goal::Apply(set) => {
            let state = master.desired_for(std::slice::from_ref(set), is_local).await?;
            let (own, profile) = (set.clone(), profile.clone());
            let planning = move || (plan::update(&own, &state, &profile, &facts), state.changes);
            let (plan, in_force) = master.env.exec.off_thread(planning).await;
            let plan = plan.map_err(|error| refused(&error))?;
            let damaged = master.store.damaged()?;
            if let Some(run) = damaged.iter().find(|run| run.is_undone_by(set, &plan, &in_force)) {
                let message = format!("this could undo a change, since {run}\n{}", run.advice());
                return Err(Fault::new(Cause::Refused, message));
            }
            Ok(plan)
        }
        Goal::Revert { run, .. } => {
            let (done, profile) = (master.store.run(run)?.done()?, profile.clone());
            master.env.exec.off_thread(move || plan::revert(&done, &profile, &facts)).await
        }
        Goal::Job { work: Work::Certificates { days }, .. } => {
            Ok(certificates::plan(master, *days, &facts).await?)
        }
        // Nobody knows what a command will stop.
        Goal::Job { .. } => Ok(Plan { disrupts: Component::ALL.into(), ..Plan::default() }),
    };
    let plan = plan.map_err(|error| refused(&error))?;
    Ok(Proposal { digest: plan.digest(profile), plan, version })
}

async fn running(process: &Process, live: &Manifests) -> Running {
    let Process { component, args, age, .. } = process.clone();
    let origin = origin(process, live).await;
    Running { component, args, environment: process.environment(), age, uid: process.uid(), origin }
}

async fn origin(process: &Process, live: &Manifests) -> Origin {
    let mut sources = live.sources.iter();
    let found = sources.find_map(|s| Some((&s.path, s.pod.container(process.component)?)));
    let Some((manifest, container)) = found else { return Origin::Earlier(None) };
    if files::unchanged_for(process.env, manifest).is_some_and(|time| process.age < time) {
        return Origin::CurrentManifest;
    }
    let Some(pod) = process.pod() else { return Origin::Earlier(None) };
    Origin::Earlier(runtime::container(process.env, &pod, &container.name).await.ok())
}

impl Proposal {
    pub fn require_digest(&self, consent: &Consent) -> Result<(), Fault> {
        match &consent.expect {
            Some(expected) if !expected.eq_ignore_ascii_case(&self.digest) => Err(Fault::new(
                Cause::Refused,
                format!("the plan is now {}, not the {expected} that was reviewed", self.digest),
            )),
            _ => Ok(()),
        }
    }
}

/// This master's own apiserver is asked: in an upgrade its peers run another version. If it is
/// down, the tag in the manifest that the kubelet runs will do. A template's is a placeholder.
pub async fn running_version(node: &Node) -> Result<semver::Version, String> {
    let server = node.apiserver();
    let asked = async { node.api.clone()?.version(server).await }.await;
    let tag = || image::version(&node.live.find(Component::Apiserver)?.1.image);
    match asked {
        Ok(version) => parse_version(&version).ok_or(format!("the apiserver says `{version}`")),
        Err(reason) => tag().ok_or(format!("{server}: {reason}")),
    }
}
