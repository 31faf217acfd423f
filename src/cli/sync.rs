//! `sync`: reapplies missing changes, or generates a change that makes the masters match.

use std::collections::BTreeMap;

use serde_json::json;

use super::args::{RunArgs, SafetyArgs, SessionArgs, SyncArgs};
use super::change::as_yaml;
use super::failure::Failure;
use super::output::{Exit, Report};
use super::request::{self, RunRequest};
use super::rollout::{self, RolloutOptionArgs};
use crate::change::file::{ChangeFile, EditFile};
use crate::change::{Change, ChangeSet, Component, Field, NodeValues};
use crate::cluster::api::MirrorPod;
use crate::observe::master::Master;
use crate::plan::difference::{PodOnNode, copy_setting, differences};
use crate::{list, spelling};

pub async fn sync(master: &Master, args: SyncArgs) -> Result<Report, Failure> {
    if let Some(model) = &args.like {
        return generate_matching_change(master, model).await;
    }
    let (record, cluster_state) = (master.record().await?, master.cluster_state().await?);
    let changes = master.desired(Some(&record))?.changes;
    let elsewhere =
        cluster_state.reports.iter().flat_map(|report| &report.changes).map(|it| &*it.drift.change);
    let known: Vec<_> = changes.iter().map(|it| it.name()).chain(elsewhere).collect();
    if let Some(name) = args.names.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(request::unknown_change(name, "is not in force", &changes));
    }
    let set = ChangeSet::syncing(args.names);
    if !args.here {
        return rollout::start::change(master, set, false, &args.options, args.progress).await;
    }
    if let Some(active) = cluster_state.current_rollouts()?.active_unless_dry_run() {
        let message = format!(
            "a rollout is in progress, and may alter which changes this master should have\n{}",
            rollout::headline(active)
        );
        return Err(Failure::new(Exit::LockBusy, message));
    }
    let RolloutOptionArgs {
        dry_run,
        waiting: SessionArgs { yes, lock_wait },
        retry,
        allow_outage,
        accept,
        reason,
        ..
    } = args.options;
    let permits = SafetyArgs { retry, allow_outage, accept, reason, ..SafetyArgs::default() };
    let options = RunArgs { dry_run, waiting: SessionArgs { yes, lock_wait }, permits };
    super::run::change(master, RunRequest::Apply { set, prune: false }, options, None).await
}

/// `sync --like`. Compares mirror pods, because a master cannot read another master's manifests.
async fn generate_matching_change(master: &Master, model: &str) -> Result<Report, Failure> {
    let mirrors = master
        .node()
        .await
        .api
        .map_err(|why| Failure::new(Exit::Refused, why))?
        .mirror_pods()
        .await?;
    let values = |mirror: &MirrorPod| NodeValues {
        name: Some(mirror.node.clone()),
        address: mirror.apiserver_address(),
    };
    let apiservers = mirrors.iter().filter(|it| it.pod.container(Component::Apiserver).is_some());
    let nodes: BTreeMap<&str, _> =
        apiservers.map(|mirror| (&*mirror.node, values(mirror))).collect();
    let Some(own) = nodes.get(model) else {
        return Err(Failure::new(
            Exit::Usage,
            spelling::unknown("master", model, &Vec::from_iter(nodes.keys().copied())),
        ));
    };
    let others = Vec::from_iter(nodes.values().filter(|it| it.name != own.name).cloned());
    let (mut edits, mut omitted) = (Vec::new(), Vec::new());
    for component in Component::CONTROL_PLANE {
        let placed = |node: &str| {
            let mirror =
                mirrors.iter().find(|it| it.node == node && it.pod.container(component).is_some());
            Some(PodOnNode { pod: &mirror?.pod, node: nodes.get(node)? })
        };
        let (found, missing): (Vec<&str>, Vec<_>) =
            nodes.keys().partition(|node| placed(node).is_some());
        if !found.is_empty() && !missing.is_empty() {
            omitted.push(format!("{component}, which has no mirror pod on {}", list(missing)));
        }
        let Some(model) = placed(model) else { continue };
        let differing = found
            .into_iter()
            .filter_map(placed)
            .flat_map(|other| differences(component, model, other));
        let mut edit = EditFile::new(component);
        for setting in indexmap::IndexSet::<_>::from_iter(differing) {
            let is_copied = setting.field() != Some(&Field::Image)
                && copy_setting(&mut edit, &setting, model, &others);
            omitted.extend((!is_copied).then(|| format!("{setting} of {component}")));
        }
        edits.extend((edit != EditFile::new(component)).then_some(edit));
    }
    let stem = model.chars().take(54).collect::<String>();
    let in_force = master.desired(Some(&master.record().await?))?.changes;
    let name =
        request::unused_name(&format!("like-{}", stem.trim_end_matches(['-', '.'])), &in_force);
    let change = (!edits.is_empty())
        .then(|| Change::try_from(ChangeFile { name, edits, ..ChangeFile::default() }));
    let document = change
        .transpose()
        .map_err(|it| Failure::new(Exit::Refused, it.to_string()))?
        .map(|it| it.as_document());
    if document.is_none() && omitted.is_empty() {
        master.env.terminal.tell(&format!("note: the masters already match {model}\n"));
    }
    let text = as_yaml(document.as_slice())?;
    let report =
        Report::new("Likeness", json!({"change": document, "omitted": omitted}), text).verbatim();
    Ok(match omitted.is_empty() {
        true => report,
        false => report
            .with_error(Exit::Refused, format!("the change leaves out {}", list(omitted)))
            .with_error_prefix("incomplete"),
    })
}
