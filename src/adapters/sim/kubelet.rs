//! The kubelet, and the components that it starts from the manifests.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use super::World;
use super::etcd::Membership;
use super::keys::LoadedKeys;
use super::reload::Authentication;
use crate::change::Component;
use crate::manifest::Pod;

/// What a component does with an argument whose value is one of these words. With `-on-NAME` after
/// the word, it does so only on that master.
#[derive(Debug, Clone, Copy, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Defect {
    /// It refuses its arguments, in a rehearsal too.
    Rejected,
    /// It exits as it starts.
    Crash,
    /// It runs, and never gets ready.
    Hang,
    /// It exits a moment after it has won an election.
    CrashAsLeader,
}

impl Defect {
    /// Of several, the one that shows first.
    pub fn among(argv: &[String], master: &str) -> Option<Self> {
        let values = argv.iter().filter_map(|argument| Some(argument.split_once('=')?.1));
        let words = Vec::from_iter(
            values.map(|value| value.strip_suffix(&format!("-on-{master}")).unwrap_or(value)),
        );
        let all = <Self as strum::VariantArray>::VARIANTS;
        all.iter().copied().find(|defect| words.contains(&defect.to_string().as_str()))
    }
}

pub struct Process {
    pub pid: u32,
    pub argv: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// The kubelet's, with its files merged.
    pub config: Value,
    /// The apiserver's.
    pub authentication: Authentication,
    pub keys: LoadedKeys,
    /// etcd's, once it has opened its data.
    pub(super) membership: Option<Membership>,
    /// The uid of its pod.
    pub pod: Option<String>,
    pub started: Duration,
    pub defect: Option<Defect>,
    pub listens: bool,
    listens_at: Duration,
    pub is_terminating: bool,
    /// With its last words.
    pub(super) exits_at: Option<(Duration, &'static str)>,
    pub(super) next_election: Duration,
    log: Option<PathBuf>,
}

/// One component in a manifest.
#[derive(Clone, PartialEq)]
pub struct Container {
    pub pod: Rc<StaticPod>,
    pub name: String,
    pub argv: Vec<String>,
    environment: BTreeMap<String, String>,
}

#[derive(PartialEq)]
pub struct StaticPod {
    pub name: String,
    pub uid: String,
    pub spec: Value,
}

#[derive(Default)]
pub struct Kubelet {
    pub is_running: bool,
    /// It reads no manifest until it is restarted.
    pub is_stuck: bool,
    /// It takes half a minute over each start.
    pub is_slow: bool,
    /// This component cannot start, whatever its arguments.
    pub broken: Option<Component>,
    /// What the manifests say now.
    pub on_disk: BTreeMap<Component, Container>,
    workers: BTreeMap<Component, Worker>,
}

struct Worker {
    container: Container,
    not_before: Duration,
    exits: u32,
}

impl Kubelet {
    /// It forgets its back-offs, and its containers run on.
    pub(super) fn reset(&mut self) {
        (self.is_running, self.is_stuck) = (false, false);
        self.workers.clear();
    }
}

impl World {
    pub(super) fn read_manifests(&mut self, master: usize) {
        let (path, disk) = (self.setup.installer.manifests(), &self.masters[master].disk);
        let mut paths = disk.list(path).unwrap_or_else(|_| vec![path.into()]);
        paths.retain(|path| !path.file_name().unwrap().as_encoded_bytes().starts_with(b"."));
        let (mut found, mut damaged) = (BTreeMap::new(), None);
        for (path, text) in paths.iter().filter_map(|path| Some((path, disk.read(path)?))) {
            let uid = crate::sha256(text.as_bytes())[..32].to_owned();
            let known =
                self.masters[master].kubelet.on_disk.iter().filter(|(_, it)| it.pod.uid == uid);
            let known = Vec::from_iter(known.map(|(component, it)| (*component, it.clone())));
            match Some(known).filter(|known| !known.is_empty()).or_else(|| containers(&text, uid)) {
                Some(containers) => found.extend(containers),
                None => damaged = Some(path.clone()),
            }
        }
        if let Some(path) = damaged {
            self.violate(master, format!("{} is not a whole manifest", path.display()));
        }
        self.masters[master].kubelet.on_disk = found;
    }

    pub(super) fn tick_kubelet(&mut self, master: usize) {
        if !self.masters[master].kubelet.is_running {
            return;
        }
        for component in Component::CONTROL_PLANE {
            self.follow_manifest(master, component);
            let machine = &self.masters[master];
            match (machine.processes.get(&component), machine.kubelet.workers.get(&component)) {
                (Some(Process { pod: Some(uid), .. }), worker)
                    if worker.is_none_or(|it| it.container.pod.uid != *uid) =>
                {
                    self.terminate(master, component);
                }
                (None, Some(worker)) if worker.not_before <= self.now() => {
                    let Container { pod, name, argv, environment } = worker.container.clone();
                    let folder = format!(
                        "/var/log/pods/kube-system_{}-{}_{}/{name}",
                        pod.name, machine.name, pod.uid
                    );
                    let earlier = machine.disk.list(folder.as_ref()).unwrap_or_default().len();
                    let defect = Defect::among(&argv, &machine.name);
                    self.start_process(
                        master,
                        component,
                        argv,
                        defect,
                        Some((&pod.uid, format!("{folder}/{earlier}.log").into())),
                    );
                    self.masters[master].processes.get_mut(&component).unwrap().environment =
                        environment;
                }
                _ => {}
            }
        }
    }

    fn follow_manifest(&mut self, master: usize, component: Component) {
        let Kubelet { is_stuck, is_slow, on_disk, workers, .. } = &self.masters[master].kubelet;
        let (wanted, known) = (on_disk.get(&component), workers.get(&component));
        if *is_stuck || wanted.map(|it| &it.pod.uid) == known.map(|it| &it.container.pod.uid) {
            return;
        }
        // The kubelet backs off if a pod arrives while the old one of that name is ending.
        let old = self.masters[master].processes.contains_key(&component);
        let (wanted, least) = (
            wanted.cloned(),
            if *is_slow {
                30_000
            } else if old {
                10_000
            } else {
                200
            },
        );
        let not_before = self.soon(least..least + 800);
        let workers = &mut self.masters[master].kubelet.workers;
        match wanted {
            Some(container) => {
                workers.insert(component, Worker { container, not_before, exits: 0 })
            }
            None => workers.remove(&component),
        };
    }

    /// `pod` has the uid and the log.
    pub(super) fn start_process(
        &mut self,
        master: usize,
        component: Component,
        argv: Vec<String>,
        defect: Option<Defect>,
        pod: Option<(&str, PathBuf)>,
    ) {
        let machine = &self.masters[master];
        let is_broken = machine.kubelet.broken == Some(component);
        let defect = defect.or(is_broken.then_some(Defect::Crash));
        let crashes = matches!(defect, Some(Defect::Crash | Defect::Rejected));
        let (uid, log) = pod.unzip();
        let process = Process {
            pid: 100 + self.masters[master].next_id() as u32,
            argv,
            environment: BTreeMap::new(),
            config: Value::Null,
            authentication: Authentication::default(),
            keys: LoadedKeys::default(),
            membership: None,
            pod: uid.map(Into::into),
            started: self.now(),
            defect,
            listens: false,
            listens_at: self.soon(600..2000),
            is_terminating: false,
            exits_at: crashes.then(|| (self.soon(0..500), "Error: it cannot start")),
            next_election: Duration::ZERO,
            log,
        };
        self.note(master, format_args!("starts {component}"));
        self.write_log(master, process.log.clone(), "I0101 starting");
        self.masters[master].processes.insert(component, process);
    }

    fn write_log(&mut self, master: usize, log: Option<PathBuf>, line: &str) {
        let (now, Some(log)) = (self.wall_clock(master), log) else { return };
        let disk = &mut self.masters[master].disk;
        disk.now = now;
        disk.install(
            &log,
            &format!("{}{now} stderr F {line}\n", disk.read(&log).unwrap_or_default()),
        );
    }

    /// As SIGTERM does.
    pub(super) fn terminate(&mut self, master: usize, component: Component) {
        if self.masters[master].processes.get(&component).is_none_or(|it| it.is_terminating) {
            return;
        }
        self.resign(master, component);
        let at = self.soon(if component == Component::Apiserver { 1000..8000 } else { 100..800 });
        let process = self.masters[master].processes.get_mut(&component).unwrap();
        (process.is_terminating, process.listens, process.exits_at) =
            (true, false, Some((at, "I0101 stopping")));
    }

    pub fn end_process(&mut self, master: usize, component: Component, last_words: Option<&str>) {
        let Some(process) = self.masters[master].processes.remove(&component) else { return };
        self.note(master, format_args!("{component} exits: {}", last_words.unwrap_or("killed")));
        last_words.into_iter().for_each(|words| self.write_log(master, process.log.clone(), words));
        let soon = self.soon(300..1000);
        let worker = self.masters[master].kubelet.workers.get_mut(&component);
        if let Some(worker) =
            worker.filter(|it| Some(&it.container.pod.uid) == process.pod.as_ref())
        {
            // The real limit is five minutes, against a `timeouts.verify` of six.
            let back_off = [0, 10, 20, 40][worker.exits.min(3) as usize];
            (worker.not_before, worker.exits) =
                (soon + Duration::from_secs(back_off), worker.exits + 1);
        }
    }

    pub(super) fn tick_processes(&mut self, master: usize) {
        let now = self.now();
        for component in Component::ALL {
            let Some(process) = self.masters[master].processes.get(&component) else { continue };
            let lacks_etcd = || component == Component::Apiserver && !self.etcd_serves(master);
            match process.exits_at {
                Some((at, words)) if at <= now => self.end_process(master, component, Some(words)),
                _ if process.listens || process.is_terminating || now < process.listens_at => {}
                _ if component == Component::Etcd => match self.open_etcd_data(master) {
                    Ok(()) => {
                        self.masters[master].processes.get_mut(&component).unwrap().listens = true
                    }
                    Err(words) => self.end_process(master, component, Some(words)),
                },
                _ if !lacks_etcd() => {
                    self.masters[master].processes.get_mut(&component).unwrap().listens = true
                }
                _ if now - process.started > Duration::from_secs(20) => {
                    self.end_process(master, component, Some("Error: context deadline exceeded"));
                }
                _ => {}
            }
        }
    }
}

fn containers(text: &str, uid: String) -> Option<Vec<(Component, Container)>> {
    let parsed = Pod::parse(text).ok().filter(|_| text.ends_with("status: {}\n"))?;
    let pod = Rc::new(StaticPod {
        name: parsed.name.clone(),
        uid,
        spec: parsed.document()["spec"].clone(),
    });
    let container = |(index, it): (usize, &crate::manifest::Container)| {
        let variables = pod.spec["containers"][index]["env"].as_array().into_iter().flatten();
        let pair = |it: &Value| Some((it["name"].as_str()?.into(), it["value"].as_str()?.into()));
        let environment = variables.filter_map(pair).collect();
        let (name, argv) = (it.name.clone(), it.command.clone());
        Some((it.component?, Container { pod: pod.clone(), name, argv, environment }))
    };
    parsed.containers.iter().enumerate().map(container).collect()
}
