//! Finds the hosts that take part in a rollout. It is refused unless every master can take part and,
//! if it changes etcd, every member.

use semver::Version;

use super::socket::VERSION;
use crate::change::{Change, ChangeSet, Component, Setting};
use crate::cluster::api::NodeView;
use crate::list;
use crate::observe::control_plane::{Depth, MasterView};
use crate::observe::master::Master;
use crate::protocol::records::AgentRegistration;
use crate::protocol::rollout::NodeStatus;
use crate::protocol::run::event::Fault;

pub async fn nodes(master: &Master, set: &ChangeSet) -> Result<Vec<NodeStatus>, Fault> {
    if master.profile().etcd_only {
        return Err(Fault::refusal("this host runs only etcd; start the rollout on a master"));
    }
    let control_plane = master.observe(master.settings.timeouts.health, Depth::Quick).await;
    if let Err(reason) = &control_plane.nodes
        && !master.node().await.is_stacked()
    {
        return Err(Fault::refusal(format!("the masters cannot be listed: {reason}")));
    }
    let cluster_state = master.cluster_state().await?;
    if let others @ [_, ..] = &cluster_state.unreadable_agents()[..] {
        return Err(Fault::refusal(format!(
            "the agent on {} has another key than this master, or an older release\n\
             Give every master the same key file and release.",
            list(others)
        )));
    }
    let mut agents = cluster_state.agents;
    agents.sort_by(|a, b| a.node.cmp(&b.node));
    let missing = without_agent(&control_plane.masters, &agents);
    if !missing.is_empty() {
        return Err(Fault::refusal(format!(
            "there is no live agent on {}\nSee `systemctl status quorate` there.",
            list(missing)
        )));
    }
    let (members, missing) =
        (master.etcd().await?.members(), master.members_without_agent(&agents).await?);
    let has_member = members.iter().any(|member| member.is_local(master.env.net));
    if !missing.is_empty() && changes_etcd(master, set, has_member).await? {
        return Err(Fault::refusal(format!(
            "this changes etcd, and there is no live agent on its member {}\n\
             Install quorate there, and run `quorate etcd share-key | ssh HOST sudo quorate etcd install-key`.",
            list(missing)
        )));
    }
    if let Ok(nodes) = &control_plane.nodes
        && let foreign @ [_, ..] = &of_another_cluster(&control_plane.masters, nodes, &agents)[..]
    {
        return Err(Fault::refusal(format!(
            "the agent on {} is not on a node of this cluster\n\
             Of the clusters that share an etcd, only one can use quorate. Stop that agent.",
            list(foreign)
        )));
    }
    if let Some(reason) = mixed_versions(&agents, VERSION) {
        return Err(Fault::refusal(format!(
            "{reason}\nIf the package there is new already, run \
             `systemctl reload quorate` there."
        )));
    }
    Ok(agents
        .into_iter()
        .map(|agent| NodeStatus {
            node: agent.node,
            etcd_only: agent.etcd_only,
            ..NodeStatus::default()
        })
        .collect())
}

/// Whether the set makes or undoes an edit of etcd that every member should have. With etcd on other
/// hosts alone, `ifPresent` lets an edit be left out.
async fn changes_etcd(master: &Master, set: &ChangeSet, has_member: bool) -> Result<bool, Fault> {
    let in_force = master.record().await?.changes;
    let affected =
        in_force.iter().filter(|it| set.drops(it.name(), it.pass) || set.syncs(it.name()));
    let passes = set.changes.iter().flat_map(Change::passes).map(|pass| pass.change);
    let mut changes = passes.chain(affected.map(|it| it.change.clone()));
    let is_setting = |setting: &Setting| !matches!(setting, Setting::Permissions(_));
    Ok(changes.any(|change| {
        let mut edits = change.edits.iter().filter(|it| it.component == Component::Etcd);
        edits.any(|it| {
            (has_member || !it.if_present)
                && (it.restart || !it.part(is_setting, |_| true).is_empty())
        })
    }))
}

/// Says what to upgrade, unless every agent has the version of this process. An older agent
/// would skip the checks that a newer one relies on it for.
pub(super) fn mixed_versions(agents: &[AgentRegistration], own: &str) -> Option<String> {
    let versions = agents.iter().map(|agent| agent.version.as_str());
    let newest = versions.chain([own]).max_by_key(|version| Version::parse(version).ok())?;
    let older = agents.iter().filter(|agent| agent.version != newest);
    let mut older: Vec<_> =
        older.map(|agent| format!("{} ({})", agent.node, agent.version)).collect();
    older.extend((own != newest).then(|| format!("this program ({own})")));
    (!older.is_empty())
        .then(|| format!("quorate's versions differ: upgrade {} to {newest}", list(older)))
}

/// The masters that have no agent. Each agent counts for only one master, even where masters
/// advertise the same address.
fn without_agent<'a>(masters: &'a [MasterView], agents: &[AgentRegistration]) -> Vec<&'a str> {
    let (mut agents, mut masters) = (Vec::from_iter(agents), Vec::from_iter(masters));
    let by_name = |master: &MasterView, agent: &AgentRegistration| agent.node == master.name;
    let by_address = |master: &MasterView, agent: &AgentRegistration| {
        let of_node = master.node.iter().flat_map(|node| &node.addresses);
        of_node.chain([&master.address]).any(|address| agent.address == Some(*address))
    };
    for fits in [by_name, by_address] {
        masters.retain(|master| {
            agents
                .iter()
                .position(|agent| fits(master, agent))
                .map(|at| agents.remove(at))
                .is_none()
        });
    }
    masters.into_iter().map(|master| master.name.as_str()).collect()
}

/// Two clusters on one etcd see each other's agents if they were given one key file.
fn of_another_cluster<'a>(
    masters: &[MasterView],
    nodes: &[NodeView],
    agents: &'a [AgentRegistration],
) -> Vec<&'a str> {
    let is_ours = |agent: &&AgentRegistration| {
        let mut addresses = nodes.iter().flat_map(|node| &node.addresses);
        agent.etcd_only
            || masters.iter().any(|it| it.name == agent.node || Some(it.address) == agent.address)
            || agent.address.is_none_or(|own| addresses.any(|address| *address == own))
    };
    agents.iter().filter(|agent| !is_ours(agent)).map(|agent| agent.node.as_str()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_upgrade(versions: [&str; 3], own: &str) -> Option<String> {
        let agent = |(node, version): (&str, &str)| AgentRegistration {
            node: node.into(),
            version: version.into(),
            ..AgentRegistration::default()
        };
        let agents: Vec<_> = ["m1", "m2", "m3"].into_iter().zip(versions).map(agent).collect();
        Some(mixed_versions(&agents, own)?.split_once(": ")?.1.into())
    }

    #[test]
    fn every_agent_that_is_older_than_the_newest_version_is_named() {
        assert_eq!(to_upgrade(["0.3.0"; 3], "0.3.0"), None);
        assert_eq!(
            to_upgrade(["0.9.0", "0.10.0", "0.2.0"], "0.10.0").unwrap(),
            "upgrade m1 (0.9.0), m3 (0.2.0) to 0.10.0"
        );
    }

    #[test]
    fn agents_that_agree_must_also_have_the_version_of_the_command() {
        assert_eq!(
            to_upgrade(["0.2.0"; 3], "0.3.0").unwrap(),
            "upgrade m1 (0.2.0), m2 (0.2.0), m3 (0.2.0) to 0.3.0"
        );
        assert_eq!(
            to_upgrade(["0.4.0"; 3], "0.3.0").unwrap(),
            "upgrade this program (0.3.0) to 0.4.0"
        );
    }

    #[test]
    fn an_agent_is_found_by_name_or_address_and_counts_once() {
        let mut masters = crate::checks::health::tests::healthy().masters;
        let agent = |node: &str, address| AgentRegistration {
            node: node.into(),
            address,
            ..AgentRegistration::default()
        };
        let agents = [agent("m1", None), agent("another-name", Some(masters[1].address))];
        assert_eq!(without_agent(&masters, &agents), ["m3"]);
        assert!(of_another_cluster(&masters, &[], &agents).is_empty());
        let foreign = [agent("theirs", Some([198, 51, 100, 1].into()))];
        assert_eq!(of_another_cluster(&masters, &[], &foreign), ["theirs"]);
        masters[2].address = masters[1].address;
        assert_eq!(without_agent(&masters, &agents), ["m3"]);
    }
}
