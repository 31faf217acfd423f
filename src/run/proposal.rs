//! Planning on a live master: gathering the facts, and the plan that they lead to.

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
use crate::plan::{self, Facts, Plan, Running};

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
    let editable = Manifests::editable(profile).map_err(|error| refused(&error))?;
    Ok(Facts {
        appended: manifests::appended(profile, &editable, &node.live)?,
        sources: editable.sources,
        unreadable: editable.unreadable,
        version: running_version(&node).await,
        node: master.values(&node),
        running: node.processes.iter().map(running).collect(),
        live: node.live.sources.into_iter().map(|source| source.pod).collect(),
        disk: Box::new(master.folders()),
    })
}

pub async fn propose(master: &Master, goal: &Goal) -> Result<Proposal, Fault> {
    let (profile, facts) = (master.profile(), facts(master).await?);
    let plan = match goal {
        Goal::Apply(change) => plan::apply(change, profile, &facts),
        Goal::Revert { run, .. } => plan::revert(&master.store.run(run)?.done()?, profile, &facts),
        Goal::Job { work: Work::Certificates { days }, .. } => {
            Ok(certificates::plan(master, *days, &facts).await?)
        }
        // Nobody knows what a command will stop.
        Goal::Job { .. } => Ok(Plan { disrupts: Component::ALL.into(), ..Plan::default() }),
    };
    let plan = plan.map_err(|error| refused(&error))?;
    Ok(Proposal { digest: plan.digest(profile), plan, version: facts.version.ok() })
}

fn running(process: &Process) -> Running {
    let Process { component, args, age, .. } = process.clone();
    Running { component, args, environment: process.environment(), age, uid: process.uid() }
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
