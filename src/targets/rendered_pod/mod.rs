//! A template from which a command of the host renders the manifest, as on Platform9.

use async_trait::async_trait;

use super::rehearsal::Rehearsal;
use super::static_pod::StaticPod;
use super::{Proof, Restart, Target};
use crate::change::Component;
use crate::host::manifests::{self, Manifests};
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::proposal::refused;
use crate::observe::startup::Progress;
use crate::plan::{Facts, Intended};
use crate::profile::Profile;
use crate::protocol::run::event::Fault;

pub struct RenderedPod;

#[async_trait(?Send)]
impl Target for RenderedPod {
    fn handles(&self, profile: &Profile, _: Component, is_service: bool) -> bool {
        profile.restart.is_some() && !is_service
    }

    async fn read(&self, master: &Master, node: &Node, facts: &mut Facts) -> Result<(), Fault> {
        let (fs, profile) = (master.env.fs, master.profile());
        if profile.template.is_some() {
            let template = Manifests::editable(fs, profile).map_err(|error| refused(&error))?;
            facts.appended = manifests::appended(fs, profile, &template, &node.live_manifests)?;
            (facts.sources, facts.unreadable) = (template.sources, template.unreadable);
        }
        Ok(())
    }

    async fn rehearse(
        &self,
        node: &Node,
        component: Component,
        intended: &Intended,
    ) -> Result<Rehearsal, String> {
        StaticPod.rehearse(node, component, intended).await
    }

    fn restart<'a>(&self, profile: &'a Profile) -> Restart<'a> {
        profile.restart.as_ref().map_or(Restart::ByKubelet, Restart::Command)
    }

    async fn prove(&self, proof: &Proof<'_>) -> Progress {
        StaticPod.prove(proof).await
    }
}
