//! Planning on a live master: the facts that the planner needs, and the resulting plan.

use std::sync::Arc;

use futures_util::future::join_all;

use super::local::Node;
use super::master::Master;
use crate::cause;
use crate::change::{Component, parse_version};
use crate::host::manifests::{self, Manifests};
use crate::host::process::Process;
use crate::host::{files, runtime};
use crate::manifest::image::version_in_tag;
use crate::plan::{Facts, Origin, Plan, RunningProcess};
use crate::protocol::run::event::{Cause, Fault, RunOptions};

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
        appended: manifests::appended(master.env.fs, profile, &editable, &node.live_manifests)?,
        sources: editable.sources,
        unreadable: editable.unreadable,
        version: running_version(&node).await,
        node: master.node_values(&node),
        running: join_all(
            node.processes.iter().map(|process| running(process, &node.live_manifests)),
        )
        .await,
        kubelet_pods: node.live_manifests.sources.into_iter().map(|source| source.pod).collect(),
        disk: Arc::new(master.side_file_folders()),
    })
}

async fn running(process: &Process, live: &Manifests) -> RunningProcess {
    let Process { component, args, age, .. } = process.clone();
    let origin = origin(process, live).await;
    RunningProcess {
        component,
        args,
        environment: process.environment(),
        age,
        uid: process.uid(),
        origin,
    }
}

async fn origin(process: &Process, live: &Manifests) -> Origin {
    let mut sources = live.sources.iter();
    let found = sources.find_map(|s| Some((&s.path, s.pod.container(process.component)?)));
    let Some((manifest, container)) = found else { return Origin::Earlier(None) };
    if files::unchanged_for(process.env, manifest).is_some_and(|time| process.age < time) {
        return Origin::CurrentManifest;
    }
    let Some(pod) = process.pod_uid() else { return Origin::Earlier(None) };
    Origin::Earlier(runtime::container(process.env, &pod, &container.name).await.ok())
}

/// Asks this master's own apiserver, because during an upgrade its peers run another version. If it
/// is down, uses the image tag in the live manifest. A template's tag is only a placeholder.
pub async fn running_version(node: &Node) -> Result<semver::Version, String> {
    let server = node.apiserver();
    let asked = async { node.api.clone()?.version(server).await }.await;
    let tag = || version_in_tag(&node.live_manifests.find(Component::Apiserver)?.1.image);
    match asked {
        Ok(version) => parse_version(&version)
            .ok_or(format!("cannot parse the apiserver's version `{version}`")),
        Err(reason) => tag().ok_or(format!("{server}: {reason}")),
    }
}

impl Proposal {
    pub fn new(master: &Master, plan: Plan, version: Option<semver::Version>) -> Self {
        Self { digest: plan.digest(master.profile()), plan, version }
    }

    /// A proposal for an operation that disrupts components but edits no file.
    pub fn disrupting(master: &Master, components: impl IntoIterator<Item = Component>) -> Self {
        Self::new(
            master,
            Plan { disrupts: components.into_iter().collect(), ..Plan::default() },
            None,
        )
    }

    /// Refuses the plan if its digest differs from the one that was reviewed.
    pub async fn require_reviewed(
        &self,
        master: &Master,
        options: &RunOptions,
    ) -> Result<(), Fault> {
        let message = match (&options.expect, &options.expect_keyed) {
            (Some(expected), _) if !expected.eq_ignore_ascii_case(&self.digest) => {
                format!("the plan is now {}, not the {expected} that was reviewed", self.digest)
            }
            (_, Some(expected))
                if *expected != master.state_store().await?.key.keyed_hash(&self.digest) =>
            {
                "the plan has changed since every master planned".into()
            }
            _ => return Ok(()),
        };
        Err(Fault::new(Cause::Refused, message))
    }
}
