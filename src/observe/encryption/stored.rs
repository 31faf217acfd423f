//! Finds each resource in etcd, and counts its values by encryption key. No value is retained.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::cause;
use crate::change::{Component, Flags};
use crate::cluster::etcd::Etcd;
use crate::observe::local::Node;
use crate::plan::encryption::{Config, Prefix, Resource};

/// The resources whose etcd prefix differs from their name.
const IRREGULAR_PREFIXES: [(&str, &str); 6] = [
    ("endpoints", "services/endpoints"),
    ("ingresses", "ingress"),
    ("nodes", "minions"),
    ("podsecuritypolicies", "podsecuritypolicy"),
    ("replicationcontrollers", "controllers"),
    ("services", "services/specs"),
];
const CORE_RESOURCES: &str = "configmaps endpoints events limitranges namespaces nodes persistentvolumeclaims \
    persistentvolumes pods podtemplates replicationcontrollers resourcequotas secrets \
    serviceaccounts services";

/// Counts of stored values, by resource and by the encryption key that wrote them.
pub type Counts = BTreeMap<(Resource, Prefix), Count>;

#[derive(Debug, Clone, Default)]
pub struct Count {
    pub values: usize,
    /// The etcd key of one of them.
    pub example: String,
}

pub struct Storage {
    pub etcd: Rc<Etcd>,
    /// The `--etcd-prefix`, with a trailing slash.
    root: String,
    /// The resources that `--etcd-servers-overrides` stores in another etcd.
    overridden: Vec<Resource>,
}

impl Storage {
    pub fn of(node: &Node) -> Result<Self, String> {
        Ok(Self::new(node.etcd.clone()?, &node.live_manifests.flags(Component::Apiserver)))
    }

    pub fn new(etcd: Rc<Etcd>, apiserver: &Flags) -> Self {
        Self { etcd, root: root(apiserver), overridden: overridden_resources(apiserver) }
    }

    /// The etcd prefixes that a resource's values may be under.
    pub fn etcd_prefixes(&self, resource: &Resource) -> Result<Vec<String>, String> {
        if self.overridden.contains(resource) {
            return Err(format!("--etcd-servers-overrides keeps {resource} in another etcd"));
        }
        Ok(relative_prefixes(resource)
            .iter()
            .map(|folder| format!("{}{folder}", self.root))
            .collect())
    }

    /// Counts the values of the `wanted` resources that were written after a revision.
    pub async fn count(
        &self,
        wanted: &BTreeSet<Resource>,
        configs: &[&Config],
        since: i64,
    ) -> Result<Counts, String> {
        let all = &crate::plan::encryption::resources(configs.iter().copied()) | wanted;
        let known = configs.iter().flat_map(|config| config.prefixes()).cloned().collect();
        for moved in &self.overridden {
            if matching_entries(&all, moved.name(), Some(moved.group()))
                .any(|it| wanted.contains(it))
            {
                self.etcd_prefixes(moved)?;
            }
        }
        let mut folders = BTreeSet::new();
        for resource in wanted {
            folders.extend(self.etcd_prefixes(resource)?);
        }
        if folders.contains(&self.root) {
            folders = [self.root.clone()].into();
        }
        let mut counts = Counts::new();
        for folder in folders {
            let mut pages = self.etcd.pages(&folder);
            while let Some(page) = pages.next().await.map_err(|error| cause::chain(&error))? {
                for entry in page.iter().filter(|entry| entry.mod_revision > since) {
                    let key = String::from_utf8_lossy(&entry.key);
                    let (name, group) = resource_at(&key[self.root.len()..]);
                    for resource in
                        matching_entries(&all, name, group).filter(|it| wanted.contains(it))
                    {
                        let slot = (resource.clone(), Prefix::of(&entry.value, &known));
                        let first = || Count { values: 0, example: key.to_string() };
                        counts.entry(slot).or_insert_with(first).values += 1;
                    }
                }
            }
        }
        Ok(counts)
    }

    pub async fn revision(&self) -> Result<i64, String> {
        let mut reasons = Vec::new();
        for member in self.etcd.members() {
            match self.etcd.status(&member).await {
                Ok(status) => return Ok(status.revision),
                Err(reason) => reasons.push(reason),
            }
        }
        Err(crate::list(reasons))
    }
}

impl Count {
    pub fn describe(&self, resource: &Resource, prefix: &Prefix) -> String {
        let Self { values, example } = self;
        format!("etcd holds {values} object(s) of {resource} under {prefix}, such as {example}")
    }
}

pub fn root(flags: &Flags) -> String {
    let parts = flags.last("etcd-prefix").unwrap_or("registry").split('/');
    parts.filter(|part| !part.is_empty()).fold("/".into(), |root, part| format!("{root}{part}/"))
}

fn overridden_resources(flags: &Flags) -> Vec<Resource> {
    let entries = flags.named("etcd-servers-overrides").flat_map(|flag| flag.entries());
    let names = entries.filter_map(|entry| entry.split('#').next()?.split_once('/'));
    names.map(|(group, name)| format!("{name}.{group}").as_str().into()).collect()
}

/// A custom resource is stored under its group, and most built-in ones are not.
fn relative_prefixes(resource: &Resource) -> Vec<String> {
    let (name, group) = (resource.name(), resource.group());
    if resource.is_wildcard() {
        return vec![String::new()];
    }
    let folder =
        IRREGULAR_PREFIXES.iter().find(|(plural, _)| *plural == name).map_or(name, |(_, it)| it);
    let bare = (group.is_empty() || is_built_in(group)).then(|| format!("{folder}/"));
    bare.into_iter().chain(group.contains('.').then(|| format!("{group}/{name}/"))).collect()
}

fn is_built_in(group: &str) -> bool {
    let stem = group.trim_end_matches(".k8s.io");
    let stem = stem.trim_end_matches(".apiserver").trim_end_matches(".authorization");
    !stem.is_empty() && !stem.contains('.')
}

/// The resource name and API group of a storage path. A group of `None` means some built-in group,
/// which the path does not name.
fn resource_at(path: &str) -> (&str, Option<&str>) {
    let mut parts = path.split('/');
    let (first, second) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    if first.contains('.') {
        return (second, Some(first));
    }
    let is_here = |folder: &str| path.strip_prefix(folder).is_some_and(|it| it.starts_with('/'));
    let name = IRREGULAR_PREFIXES
        .iter()
        .find(|(_, folder)| is_here(folder))
        .map_or(first, |(name, _)| name);
    (name, CORE_RESOURCES.split(' ').any(|core| core == name).then_some(""))
}

/// The configuration entries that may select a resource's keys. If its group is not known, there
/// may be several.
fn matching_entries<'a>(
    all: &'a BTreeSet<Resource>,
    name: &str,
    group: Option<&str>,
) -> impl Iterator<Item = &'a Resource> {
    let in_group = |it: &&Resource| group.map_or(is_built_in(it.group()), |g| g == it.group());
    let mut found: Vec<_> = all.iter().filter(in_group).filter(|it| it.name() == name).collect();
    if found.is_empty() {
        found
            .extend(all.iter().filter(in_group).filter(|it| it.is_wildcard() && it.group() != "*"));
        if found.is_empty() || group.is_none() {
            found.extend(all.get(&"*.*".into()));
        }
    }
    found.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_value_is_counted_under_the_config_entry_that_selects_its_keys() {
        let all = ["secrets", "nodes", "pandas.zoo.example", "*.", "*.apps", "*.*"];
        let all = all.map(Resource::from).into();
        for (path, expected) in [
            ("secrets/default/a", "secrets"),
            ("minions/m1", "nodes"),
            ("services/specs/default/a", "*."),
            ("zoo.example/pandas/default/a", "pandas.zoo.example"),
            ("zoo.example/secrets/default/a", "*.*"),
            ("deployments/default/a", "*.apps, *.*"),
        ] {
            let (name, group) = resource_at(path);
            assert_eq!(crate::list(matching_entries(&all, name, group)), expected, "{path}");
        }
    }

    #[test]
    fn resources_are_looked_for_where_the_apiserver_keeps_them() {
        let at = |name: &str| relative_prefixes(&name.into()).join(" ");
        assert_eq!(
            ["secrets", "nodes", "deployments.apps", "pandas.zoo.example", "*."].map(at),
            ["secrets/", "minions/", "deployments/", "zoo.example/pandas/", ""]
        );
        let args = ["--etcd-prefix=a/b/", "--etcd-servers-overrides=/events#https://e:1"];
        let flags = Flags::parse(&args.map(String::from));
        assert_eq!(
            (&*root(&flags), overridden_resources(&flags)),
            ("/a/b/", vec!["events".into()])
        );
    }
}
