//! A systemd service, with its settings in its unit's files and its environment files. This folder
//! has etcd as such a service, and what the kubelet shares with it.

mod edit;
mod syntax;
#[cfg(test)]
pub mod tests;
mod unit;

use std::sync::Arc;

use async_trait::async_trait;

use super::rehearsal::{self, Binary, Rehearsal};
use super::{Proof, Restart, Target};
use crate::cause;
use crate::change::{Component, Edit, Field, Flags};
use crate::host::process;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::startup::Progress;
use crate::plan::service::{Definition, Launch, Service, ServiceRestart, Writes};
use crate::plan::{Disk, Facts, Intended, mask};
use crate::profile::Profile;
use crate::protocol::run::event::Fault;
pub use edit::effective_arguments;
pub use unit::{Unit, UnitSource};

const ETCD: Component = Component::Etcd;

pub struct EtcdService;

#[async_trait(?Send)]
impl Target for EtcdService {
    fn handles(&self, _: &Profile, component: Component, is_service: bool) -> bool {
        component == ETCD && is_service
    }

    async fn read(&self, master: &Master, node: &Node, facts: &mut Facts) -> Result<(), Fault> {
        let profile = master.profile();
        if profile.etcd_only {
            facts.elsewhere.extend(Component::ALL.into_iter().filter(|it| *it != ETCD));
        }
        let runs_in_pod = process::components(node.env).iter().any(|it| it.component == ETCD);
        let has_manifest = facts.sources.iter().any(|source| source.pod.container(ETCD).is_some())
            || facts.unreadable.iter().any(|why| runs_in_pod || why.contains(ETCD.name()));
        if has_manifest || facts.unmanaged.contains_key(&ETCD) {
            return Ok(());
        }
        let members =
            node.etcd.as_ref().map_or_else(|_| master.store.cached_members(), |it| it.members());
        if !members.iter().any(|member| member.is_local(node.env.net)) && !profile.etcd_only {
            facts.elsewhere.extend(members.first().map(|_| ETCD));
            return Ok(());
        }
        // A member whose manifest has gone is not a service.
        match find_unit(node, ETCD, &profile.etcd_unit).await.transpose() {
            Some(source) if !runs_in_pod || source.is_ok() => {
                add_service(facts, ETCD, source.map(|it| Arc::new(it) as _));
            }
            _ => {}
        }
        Ok(())
    }

    /// With `--version`, etcd reads no variables, so the changed ones are given as flags.
    async fn rehearse(
        &self,
        node: &Node,
        component: Component,
        intended: &Intended,
    ) -> Result<Rehearsal, String> {
        let [_, launch] = intended.launches.as_ref().ok_or("its unit is not known")?;
        let changed = intended.flags.all().iter().filter(|it| intended.changed.contains(&it.name));
        let changed = Vec::from_iter(changed.map(|flag| format!("--{}={}", flag.name, flag.value)));
        let (binary, none) = (Binary::OnHost(&launch.program), Flags::parse(&[]));
        rehearsal::of_arguments(node.env, component, &binary, &none, &Flags::parse(&changed)).await
    }

    fn restart<'a>(&self, _: &'a Profile) -> Restart<'a> {
        Restart::Unit
    }

    async fn prove(&self, proof: &Proof<'_>) -> Progress {
        unmet_in_process(proof).map_or(Progress::Done, Progress::Failed)
    }
}

impl Definition for UnitSource {
    fn read(&self, disk: &dyn Disk) -> Result<Launch, String> {
        self.open(disk).launch()
    }

    fn edit(&self, disk: &dyn Disk, edit: &Edit) -> Result<Writes, String> {
        let mut unit = self.open(disk);
        unit.edit(edit).map(|()| unit.writes)
    }

    fn restart(
        &self,
        _: &dyn Disk,
        [old, new]: [&Launch; 2],
        _: bool,
    ) -> Result<ServiceRestart, String> {
        let written = |launch: &Launch, name: &str| {
            launch.pod.field(ETCD, &Field::Env(crate::manifest::etcd_variable(name))).cloned()
        };
        let flags = new.pod.flags(ETCD);
        let is_overridden = |name: &&str| {
            let value = written(new, name).filter(|it| written(old, name).as_ref() != Some(it));
            value.is_some_and(|it| it["value"] != "" && it["value"].as_str() != flags.last(name))
        };
        match flags.names().find(is_overridden) {
            Some(name) => {
                Err(format!("it has --{name}, and will not start if that is a variable too"))
            }
            None => UnitSource::restart(self, old.unit_files != new.unit_files),
        }
    }
}

/// The unit of the running process, or else the one that is called `usual`. `None` if there is
/// neither.
pub async fn find_unit(
    node: &Node,
    component: Component,
    usual: &str,
) -> Result<Option<UnitSource>, String> {
    let (units, chain) = (node.env.units, |error| cause::chain(&error));
    let process = node.processes.iter().find(|process| process.component == component);
    let name =
        match process {
            Some(process) => match units.of_process(process.identity.pid).await.map_err(chain)? {
                Some(name) => name,
                None if !process.is_alive() => usual.into(),
                None => return Err(
                    "it runs neither in a static pod nor as the main process of a systemd service"
                        .into(),
                ),
            },
            None => usual.into(),
        };
    let running =
        process.map(|it| (format!("/proc/{}/exe", it.identity.pid).into(), it.args.clone()));
    let (files, hostname) =
        (units.files(&name).await.map_err(chain)?, node.env.processes.hostname());
    Ok(files.map(|files| UnitSource { component, name, files, hostname, running }))
}

pub fn add_service(
    facts: &mut Facts,
    component: Component,
    definition: Result<Arc<dyn Definition>, String>,
) {
    facts.services.insert(component, definition.and_then(|it| Service::read(it, &*facts.disk)));
    for process in facts.running.iter_mut().filter(|process| process.component == component) {
        process.args = effective_arguments(component, &process.args, &process.environment);
        process.origin = crate::plan::Origin::Earlier(None);
    }
}

/// Describes the first flag or variable that the process does not have as the plan wants it.
pub fn unmet_in_process(proof: &Proof) -> Option<String> {
    let (component, environment) = (proof.process.component, proof.process.environment());
    let flags = Flags::parse(&effective_arguments(component, &proof.process.args, &environment));
    let mut own = proof.planned.expects.iter().filter(|it| it.component == component);
    own.find_map(|expectation| {
        let setting = &expectation.setting;
        let found = match setting.field() {
            Some(Field::Env(name)) => Vec::from_iter(environment.get(name).cloned()),
            _ => setting.flag().map(|_| flags.read(setting))?,
        };
        let wanted = proof.direction.pick(&expectation.before, &expectation.after);
        let wanted = wanted.as_ref().filter(|wanted| **wanted != found)?;
        let [found, wanted] = [&found, wanted].map(|it| mask::values(&setting.to_string(), it));
        Some(format!("runs with {setting} {found}, and should have {wanted}"))
    })
}
