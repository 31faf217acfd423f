//! A manifest that the kubelet watches.

use async_trait::async_trait;
use futures_util::future::join_all;

use super::rehearsal::{self, Rehearsal};
use super::{Proof, Restart, Target};
use crate::change::Component;
use crate::host::manifests::Manifests;
use crate::host::process::Process;
use crate::host::{files, runtime};
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::startup::Progress;
use crate::plan::{Facts, Intended, Origin, RunningProcess, mask, template_flags};
use crate::profile::Profile;
use crate::protocol::run::event::{Direction, Fault, Planned};

pub struct StaticPod;

#[async_trait(?Send)]
impl Target for StaticPod {
    fn handles(&self, _: &Profile, _: Component, is_service: bool) -> bool {
        !is_service
    }

    async fn read(&self, _: &Master, node: &Node, facts: &mut Facts) -> Result<(), Fault> {
        let live = &node.live_manifests;
        (facts.sources, facts.unreadable) = (live.sources.clone(), live.unreadable.clone());
        facts.kubelet_pods = live.sources.iter().map(|source| source.pod.clone()).collect();
        facts.running = join_all(node.processes.iter().map(|it| running(it, live))).await;
        Ok(())
    }

    async fn rehearse(
        &self,
        node: &Node,
        component: Component,
        intended: &Intended,
    ) -> Result<Rehearsal, String> {
        rehearsal::of_pod(node, component, intended).await
    }

    fn restart<'a>(&self, _: &'a Profile) -> Restart<'a> {
        Restart::ByKubelet
    }

    /// Only a process with its manifest's arguments counts as new, and `unmet_setting` holds the
    /// manifest to the plan all along.
    async fn prove(&self, _: &Proof<'_>) -> Progress {
        Progress::Done
    }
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

/// Describes the first setting in the kubelet's manifests that is wrong for this direction.
pub fn unmet_setting(
    profile: &Profile,
    planned: &Planned,
    direction: Direction,
    live: &Manifests,
) -> Option<String> {
    let mut in_pods = planned.expects.iter().filter(|it| {
        it.setting.is_in_pod()
            && !planned.services.contains_key(&it.component)
            && it.component != Component::Kubelet
    });
    in_pods.find_map(|expectation| {
        let (component, setting) = (expectation.component, &expectation.setting);
        let Some((pod, container)) = live.find(component) else {
            // A service that already runs with the setting has no manifest, and no restart.
            if component == Component::Etcd && !planned.restarts.contains(&component) {
                return None;
            }
            let lines = [format!("nothing in {} runs {component}", profile.manifests.display())];
            return Some([&lines[..], &live.unreadable].concat().join("\n"));
        };
        let found = match (setting.field(), container.arguments()) {
            (Some(_), _) => pod.read(component, setting),
            (None, Some(args)) => template_flags(profile, component, &args).read(setting),
            (None, None) => return Some(format!("the flags of {component} can no longer be read")),
        };
        let wanted = direction.pick(&expectation.before, &expectation.after);
        let wanted = wanted.as_ref().filter(|wanted| **wanted != found)?;
        let show = |values| mask::values(&setting.to_string(), values);
        let path = profile.manifests.display();
        Some(format!(
            "in {path}, {setting} of {component} is {} and should be {}",
            show(&found),
            show(wanted)
        ))
    })
}
