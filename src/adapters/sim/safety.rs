//! The safety rules of `docs/developers/safety.md`, checked at each port call that could break one.
//! They go by what is true of the world, and not by what quorate believes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use super::{World, installer, platform9};
use crate::change::Component;

/// quorate checks the cluster and then acts, so it cannot know of a failure that is newer than this.
const CHECK_TO_EFFECT: Duration = Duration::from_secs(15);

const RECOVERY: &str = "/var/lib/quorate/etcd/recovery.json";

#[derive(Default)]
pub struct Safety {
    pub violations: Vec<String>,
    /// A person has forced the lock or broken the glass, which overrules one master at a time.
    pub is_overruled: bool,
    pub allows_outage: bool,
    /// The masters that a person has cut off from every client.
    pub fenced: BTreeSet<usize>,
    has_split: bool,
    /// What quorate has taken down, each with the pid that it had, until another process works.
    stopped: BTreeMap<(usize, Component), u32>,
    last_worked: BTreeMap<(usize, Component), Duration>,
    /// By master, the arguments that a working process has had.
    pub proven: BTreeSet<(usize, String)>,
    proven_pids: BTreeSet<(usize, u32)>,
    /// By master, each text that quorate has given to a manifest or a template.
    pub written: Vec<(usize, String)>,
}

impl Safety {
    pub(super) fn stopped_on(&self, master: usize) -> impl Iterator<Item = Component> {
        self.stopped.keys().filter(move |(on, _)| *on == master).map(|(_, component)| *component)
    }
}

impl World {
    pub fn violate(&mut self, master: usize, rule: String) {
        self.note(master, format_args!("VIOLATION: {rule}"));
        self.safety.violations.push(format!("{}: {rule}", self.masters[master].name));
    }

    pub(super) fn tick_safety(&mut self) {
        self.excuse_broken_copy_after_hand_over();
        self.check_one_cluster();
        self.check_keys();
        let now = self.now();
        for (master, component) in
            self.all().flat_map(|master| Component::ALL.map(|it| (master, it)))
        {
            if self.works(master, component) {
                let (process, safety) =
                    (&self.masters[master].processes[&component], &mut self.safety);
                safety.last_worked.insert((master, component), now);
                // It may never have stopped, if the manifest came back before the kubelet had looked.
                let wanted =
                    self.masters[master].kubelet.on_disk.get(&component).map(|it| &it.pod.uid);
                let is_to_stay = wanted.is_some() && wanted == process.pod.as_ref();
                safety.stopped.retain(|key, pid| {
                    *key != (master, component) || *pid == process.pid && !is_to_stay
                });
                if safety.proven_pids.insert((master, process.pid)) {
                    safety.proven.extend(process.argv.iter().map(|it| (master, it.clone())));
                }
            }
        }
    }

    /// Beside a restored cluster, no other serves a client.
    fn check_one_cluster(&mut self) {
        if self.etcds.len() == 1 || self.safety.has_split {
            return;
        }
        let serving =
            self.all().filter(|it| self.etcd_serves(*it) && !self.safety.fenced.contains(it));
        let clusters =
            BTreeMap::from_iter(serving.filter_map(|it| Some((self.etcd_member(it)?.0, it))));
        let restored = clusters.iter().find(|(cluster, _)| self.etcds[**cluster].is_restored);
        if let Some((_, &master)) = restored.filter(|_| clusters.len() > 1) {
            self.safety.has_split = true;
            self.violate(master, "a restored cluster serves beside another".into());
        }
    }

    /// The master that the lock in etcd names.
    pub fn lock_holder(&self) -> Option<String> {
        self.lock_field("node")
    }

    fn lock_field(&self, name: &str) -> Option<String> {
        let record: Value =
            serde_json::from_slice(&self.etcd().keys.get(&b"/quorate/state/lock"[..])?.value)
                .ok()?;
        record["body"][name].as_str().map(Into::into)
    }

    /// A hand-over changes no file, so a copy that then cannot start was broken already. Its master
    /// must not keep the lock, or the changed copies could never be rolled back.
    fn excuse_broken_copy_after_hand_over(&mut self) {
        let broken = |master: usize| Some((master, self.masters[master].kubelet.broken?));
        let Some(copy) =
            self.all().filter_map(broken).find(|it| self.safety.stopped.contains_key(it))
        else {
            return;
        };
        let is_own_lock = self.lock_holder().as_ref() == Some(&self.masters[copy.0].name);
        if is_own_lock
            && self.lock_field("change").is_some_and(|it| it.contains("leader-hand-over"))
        {
            self.safety.stopped.remove(&copy);
        }
    }

    /// After a program has changed these paths.
    pub(super) fn check_write(&mut self, program: usize, paths: &[&Path]) {
        let (master, installer) = (self.programs[program].master, self.setup.installer);
        let is_source = |path: &&&Path| {
            path.extension().is_some_and(|it| it == "yaml")
                && Component::CONTROL_PLANE.iter().any(|it| installer.source(*it) == **path)
        };
        let Some(path) = paths.iter().find(is_source) else { return };
        self.safety.written.extend(self.masters[master].disk.read(path).map(|text| (master, text)));
        let before = self.masters[master].kubelet.on_disk.clone();
        self.read_manifests(master);
        let machine = &self.masters[master];
        let is_replaced = |component: &Component| {
            let running = machine.processes.get(component).and_then(|process| process.pod.as_ref());
            let [old, new] =
                [&before, &machine.kubelet.on_disk].map(|all| Some(&all.get(component)?.pod.uid));
            running.is_some() && running == old && old != new
        };
        let replaced = Vec::from_iter(Component::CONTROL_PLANE.into_iter().filter(is_replaced));
        // Anybody may put back a manifest that was set aside.
        if !paths[0].to_string_lossy().ends_with(".quorate-aside") {
            self.check_stop(program, &replaced, "writes a manifest");
        }
    }

    pub(super) fn check_restart_command(&mut self, program: usize) {
        let master = self.programs[program].master;
        let units = &self.masters[master].units;
        if installer::AGENTS.iter().any(|agent| units.contains_key(*agent)) {
            self.violate(master, "the restart command starts while a host agent runs".into());
        } else if units.values().any(|unit| unit.argv == platform9::RESTART && unit.ended.is_none())
        {
            self.violate(master, "two restart commands run at once".into());
        }
        self.check_stop(program, &Component::CONTROL_PLANE, "runs the restart command");
    }

    /// As a program does something that ends these components.
    pub(super) fn check_stop(&mut self, program: usize, components: &[Component], action: &str) {
        let master = self.programs[program].master;
        self.note(master, format!("{} {action}", self.programs[program].name));
        // A member that rejoins is broken already, and a restore is an outage.
        if self.masters[master].disk.is_durable(RECOVERY.as_ref()) {
            return;
        }
        let working =
            Vec::from_iter(components.iter().copied().filter(|it| self.works(master, *it)));
        let broken =
            [self.undurable_intent(master), self.not_alone(master), self.outage(program, &working)];
        for rule in broken.into_iter().flatten() {
            self.violate(master, format!("quorate {action}, but {rule}"));
        }
        for component in working {
            self.safety
                .stopped
                .insert((master, component), self.masters[master].processes[&component].pid);
        }
    }

    fn undurable_intent(&self, master: usize) -> Option<String> {
        let disk = &self.masters[master].disk;
        let is_open = |run: &std::path::PathBuf| {
            let journal = disk.read(run.join("journal.jsonl")).unwrap_or_default();
            let has = |event: &str| journal.contains(&format!(r#""event":"{event}""#));
            (has("writing") || has("disrupting")) && disk.find(&run.join("ended.jsonl")).is_err()
        };
        let open = Vec::from_iter(
            disk.list("/var/lib/quorate/runs".as_ref()).into_iter().flatten().filter(is_open),
        );
        if open.is_empty() {
            return Some("no open journal says so".into());
        }
        let is_needed = |path: &std::path::PathBuf| {
            path.extension().is_some_and(|it| it == "jsonl" || it == "before")
        };
        let files =
            open.iter().flat_map(|run| disk.list(run).unwrap_or_default()).filter(is_needed);
        let mut files =
            files.filter(|path| !path.file_name().unwrap().as_encoded_bytes().starts_with(b"."));
        files
            .find(|path| !disk.is_durable(path))
            .map(|path| format!("{} is not synced", path.display()))
    }

    fn not_alone(&self, master: usize) -> Option<String> {
        let other = self.safety.stopped.keys().find(|(other, _)| *other != master);
        match other {
            _ if self.safety.is_overruled => None,
            _ if self.lock_holder().as_ref() != Some(&self.masters[master].name) => {
                Some("it does not hold the lock".into())
            }
            Some((other, component)) => {
                Some(format!("{component} is not yet back on {}", self.masters[*other].name))
            }
            None => None,
        }
    }

    fn outage(&self, program: usize, working: &[Component]) -> Option<String> {
        let super::Program { master, paused_until, .. } = self.programs[program];
        let is_recent = |at: Duration| self.now().saturating_sub(at) < CHECK_TO_EFFECT;
        let others = |component| {
            let worked = |other: &usize| {
                self.safety.last_worked.get(&(*other, component)).is_some_and(|at| is_recent(*at))
            };
            self.all().filter(|other| *other != master).filter(worked).count()
        };
        if self.safety.allows_outage || !paused_until.is_zero() && is_recent(paused_until) {
            None
        } else if working.contains(&Component::Etcd) && others(Component::Etcd) < self.quorum() {
            Some("that costs etcd its quorum".into())
        } else {
            (working.contains(&Component::Apiserver) && others(Component::Apiserver) == 0)
                .then(|| "that stops the last apiserver".into())
        }
    }
}
