//! Finds errors that make the kubelet reject a pod, or etcd reject its settings. The kubelet still
//! stops the running pod, and reports the reason only in its own log.

use std::collections::BTreeSet;

use serde_json::Value;

use super::fields::HANDLERS;
use super::{Container, Pod};
use crate::change::{Component, Field, Setting, quantity};

impl Pod {
    pub fn validation_errors(&self) -> BTreeSet<String> {
        if self.is_service() {
            return BTreeSet::new();
        }
        let spec = &self.document()["spec"];
        let volumes = || texts(&spec["volumes"], "name");
        let mut faults: BTreeSet<_> = duplicates(volumes())
            .map(|name| format!("there are two volumes named {name}"))
            .collect();
        let volumes: BTreeSet<_> = volumes().collect();
        for container in spec["containers"].as_array().into_iter().flatten() {
            let (name, mounts) = (container["name"].as_str(), &container["volumeMounts"]);
            let doubled =
                duplicates(texts(mounts, "mountPath")).map(|at| format!("has two mounts at {at}"));
            let lost = texts(mounts, "name").filter(|name| !volumes.contains(name));
            let lost = lost.map(|name| format!("mounts {name}, which is not a volume of the pod"));
            let own = doubled.chain(lost).chain(probes(container)).chain(resources(container));
            faults.extend(own.map(|fault| format!("{} {fault}", name.unwrap_or("a container"))));
        }
        faults.extend(self.etcd_conflicts());
        faults
    }

    fn etcd_conflicts(&self) -> Vec<String> {
        let argv = self.container(Component::Etcd).map(Container::argv).unwrap_or_default();
        let words = argv.iter().flat_map(|word| word.split([' ', '\t', '\n', ';']));
        let assigned: BTreeSet<_> =
            words.filter_map(|word| Some(word.split_once('=')?.0)).collect();
        let declared = self.siblings(Component::Etcd, &Field::Env(String::new()));
        let declared = BTreeSet::from_iter(declared);
        let clash = |name: &str| {
            let variable = etcd_variable(name);
            let values =
                || self.read(Component::Etcd, &Setting::Field(Field::Env(variable.clone())));
            let place = match declared.contains(&*variable) && !values().concat().is_empty() {
                true => "`env`",
                false => assigned.contains(&*variable).then_some("script")?,
            };
            Some(format!(
                "etcd has {variable} in its {place}, and will not start if --{name} is also set"
            ))
        };
        self.flags(Component::Etcd).names().filter_map(clash).collect()
    }

    /// One of etcd's settings, from its flag or from its variable.
    pub fn etcd_setting(&self, flag: &str) -> Option<String> {
        let ways = [Setting::Field(Field::Env(etcd_variable(flag))), Setting::Flag(flag.into())];
        ways.iter().flat_map(|way| self.read(Component::Etcd, way)).rfind(|value| !value.is_empty())
    }
}

/// The environment variable equivalent to an etcd flag.
pub fn etcd_variable(flag: &str) -> String {
    format!("ETCD_{}", flag.to_uppercase().replace('-', "_"))
}

fn texts<'a>(list: &'a Value, key: &'a str) -> impl Iterator<Item = &'a str> {
    list.as_array().into_iter().flatten().filter_map(move |item| item[key].as_str())
}

fn duplicates<'a>(names: impl Iterator<Item = &'a str>) -> impl Iterator<Item = &'a str> {
    let mut seen = BTreeSet::new();
    names.filter(move |name| !seen.insert(*name))
}

fn probes(container: &Value) -> impl Iterator<Item = String> {
    super::Probe::KINDS.into_iter().filter_map(|kind| {
        let probe = container.get(format!("{kind}Probe")).filter(|probe| !probe.is_null())?;
        let handlers: Vec<_> = HANDLERS.into_iter().filter(|key| !probe[key].is_null()).collect();
        let has_port = |port: &Value| match port {
            Value::String(name) => {
                super::has_placeholder(name)
                    || texts(&container["ports"], "name").any(|n| n == name)
            }
            number => number.as_u64().is_some_and(|port| (1..=65535).contains(&port)),
        };
        let fault = match handlers[..] {
            _ if kind != "readiness" && probe["successThreshold"].as_u64() > Some(1) => {
                "a successThreshold above 1"
            }
            ["exec"] if probe["exec"]["command"][0].is_null() => "no command",
            ["exec"] => return None,
            [handler] if has_port(&probe[handler]["port"]) => return None,
            [_] => "no port, or one that the container does not have",
            _ => "not exactly one of httpGet, tcpSocket and exec",
        };
        Some(format!("has a {kind} probe with {fault}"))
    })
}

fn resources(container: &Value) -> impl Iterator<Item = String> {
    let amount = |value: &Value| quantity(value.to_string().trim_matches('"'));
    let requests = container["resources"]["requests"].as_object().into_iter().flatten();
    requests.filter_map(move |(name, request)| {
        let limit = amount(&container["resources"]["limits"][name])?;
        (amount(request)? > limit).then(|| format!("requests more {name} than its limit"))
    })
}
