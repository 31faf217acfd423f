//! A plan for a live master.

use super::local::Node;
use super::master::Master;
use crate::cause;
use crate::change::{Component, parse_version};
use crate::manifest::image::version_in_tag;
use crate::plan::Plan;
use crate::protocol::run::event::{Fault, RunOptions};

pub struct Proposal {
    pub plan: Plan,
    pub digest: String,
    pub version: Option<semver::Version>,
}

pub fn refused(error: &(dyn std::error::Error + 'static)) -> Fault {
    Fault::refusal(cause::chain(error))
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
        let drains = master.profile().restart.as_ref().is_some_and(|restart| restart.drains);
        let disrupts = components.into_iter().collect();
        Self::new(master, Plan { disrupts, drains, ..Plan::default() }, None)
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
        Err(Fault::refusal(message))
    }
}
