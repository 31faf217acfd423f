//! A component's flags together with the files that they name, before or after a plan.

use std::rc::Rc;

use serde_json::Value;

use crate::change::{Component, Flags, go_bool};
use crate::host::side;
use crate::manifest::{Pod, etcd_variable};
use crate::observe::local::Node;
use crate::plan::{Plan, SideEdit, rendered_args, template_flags};
use crate::ports::Fs;
use crate::profile::Profile;
use crate::yaml;

/// Reads the file at a path in the container, if it is mounted from the host.
type Files<'a> = Rc<dyn Fn(&str) -> Option<Vec<u8>> + 'a>;

pub struct Config<'a> {
    pub flags: Flags,
    pub files: Files<'a>,
}

impl Config<'_> {
    pub fn with_flags(&self, flags: Flags) -> Self {
        Self { flags, files: self.files.clone() }
    }

    /// An empty value counts as unset.
    pub fn value(&self, flag: &str) -> Option<&str> {
        self.flags.last(flag).filter(|value| !value.is_empty())
    }

    pub fn is_on(&self, flag: &str, default: bool) -> bool {
        self.value(flag).and_then(go_bool).unwrap_or(default)
    }

    pub fn list(&self, flag: &str) -> Vec<&str> {
        let entries = self.flags.effective(flag).into_iter().flat_map(|flag| flag.entries());
        entries.map(str::trim).filter(|entry| !entry.is_empty()).collect()
    }

    pub fn file(&self, flag: &str) -> Option<Vec<u8>> {
        (self.files)(self.value(flag)?)
    }

    pub fn document(&self, flag: &str) -> Option<Value> {
        yaml::read(str::from_utf8(&self.file(flag)?).ok()?).ok()
    }
}

/// The component's configuration now, and after the plan. `None` if the plan does not change it.
pub fn before_and_after<'a>(
    profile: &Profile,
    node: &'a Node,
    plan: &'a Plan,
    component: Component,
) -> Option<(Config<'a>, Config<'a>)> {
    let intended = plan.intended.get(&component)?;
    let live = node.live_manifests.find(component).map_or(&intended.old_pod, |(pod, _)| pod);
    let running = node.processes.iter().find(|process| process.component == component);
    let args = running.map(|process| process.args.clone());
    let args = args.or_else(|| live.container(component)?.arguments()).unwrap_or_default();
    let before = template_flags(profile, component, &args);
    let after = Flags::parse(&rendered_args(&intended.flags, &before));
    let config = |pod: &'a Pod, flags, side: &'a [SideEdit]| Config {
        flags: if component == Component::Etcd { with_variables(pod, flags) } else { flags },
        files: Rc::new(move |path| read(node.env.fs, pod, component, side, path)),
    };
    Some((config(live, before, &[]), config(&intended.pod, after, &plan.side_files)))
}

/// etcd also reads each flag from an environment variable.
fn with_variables(pod: &Pod, flags: Flags) -> Flags {
    let variables = ETCD_FLAGS.into_iter().filter_map(|name| {
        let field = crate::change::Field::Env(etcd_variable(name));
        Some(format!("--{name}={}", pod.field(Component::Etcd, &field)?["value"].as_str()?))
    });
    let given = flags.all().iter().map(|flag| format!("--{}={}", flag.name, flag.value));
    Flags::parse(&variables.chain(given).collect::<Vec<_>>())
}

fn read(
    fs: &dyn Fs,
    pod: &Pod,
    component: Component,
    side: &[SideEdit],
    path: &str,
) -> Option<Vec<u8>> {
    let path = side::resolve(fs, &pod.host_path(pod.container(component)?, path)?).ok()?;
    match side.iter().find(|edit| edit.path == path) {
        Some(edit) => edit.after.clone()?.content,
        None => side::read_entry(fs, &path).ok()??.content,
    }
}

/// The flags that `check_etcd_client_auth` reads, in groups of three: for clients, then for peers.
pub const ETCD_FLAGS: [&str; 6] = [
    "client-cert-auth",
    "trusted-ca-file",
    "listen-client-urls",
    "peer-client-cert-auth",
    "peer-trusted-ca-file",
    "listen-peer-urls",
];
