//! One master: its power, its processes, and the ports for those, the clock and the terminal.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use jiff::{SignedDuration, Timestamp};
use tokio::io::DuplexStream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::disk::Disk;
use super::kubelet::{Defect, Kubelet, Process};
use super::systemd::Unit;
use super::{Port, World, etcd, or_hang, services};
use crate::change::Component;
use crate::ports::fs::Event;
use crate::ports::{Clock, Exec, ProcessStatus, Processes, Signal, Terminal};

pub struct Machine {
    pub name: String,
    pub address: IpAddr,
    pub is_up: bool,
    pub boots: u32,
    /// When it is switched on again, or else when its services start. The agent comes before those.
    pub(super) starts_at: Option<Duration>,
    pub(super) reboots_at: Option<Duration>,
    pub skew: SignedDuration,
    pub disk: Disk,
    pub processes: BTreeMap<Component, Process>,
    pub kubelet: Kubelet,
    pub units: BTreeMap<String, Unit>,
    /// The agent's, with the program that listens.
    pub(super) socket: Option<(usize, PathBuf, UnboundedSender<DuplexStream>)>,
    /// A restore's, on etcd's peer port.
    pub(super) peer_port: Option<(usize, UnboundedSender<DuplexStream>)>,
    pub(super) watches: Vec<Watch>,
    pub is_cordoned: bool,
    pub is_in_pool: bool,
    /// Whether systemd starts quorate's agent.
    pub runs_agent: bool,
    /// The commands that have been run here, as units or directly.
    pub commands: Vec<String>,
    last_id: u64,
}

pub(super) struct Watch {
    pub id: u64,
    pub program: usize,
    pub paths: Vec<PathBuf>,
    pub events: Vec<Event>,
    pub on_event: Option<Box<dyn FnMut(Event) + Send>>,
}

impl Machine {
    pub(super) fn new(index: usize) -> Self {
        Self {
            name: format!("m{}", index + 1),
            address: [192, 0, 2, 11 + index as u8].into(),
            is_up: false,
            boots: 0,
            starts_at: None,
            reboots_at: None,
            skew: SignedDuration::ZERO,
            disk: Disk::default(),
            processes: BTreeMap::new(),
            kubelet: Kubelet::default(),
            units: BTreeMap::new(),
            socket: None,
            peer_port: None,
            watches: Vec::new(),
            is_cordoned: false,
            is_in_pool: true,
            runs_agent: true,
            commands: Vec::new(),
            last_id: 0,
        }
    }

    /// For a process, an open file or a watch.
    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn boot_id(&self) -> String {
        format!("{}-boot-{}", self.name, self.boots)
    }

    pub fn listens(&self, component: Component) -> bool {
        self.processes.get(&component).is_some_and(|process| process.listens)
    }

    /// Whether it would serve, given etcd.
    pub fn is_ready(&self, component: Component) -> bool {
        self.processes
            .get(&component)
            .is_some_and(|it| it.listens && it.defect != Some(Defect::Hang))
    }

    pub(super) fn process(&self, pid: u32) -> Option<(Component, &Process)> {
        self.processes.iter().map(|(component, it)| (*component, it)).find(|(_, it)| it.pid == pid)
    }

    pub(super) fn report_change(&mut self, path: &Path) {
        for watch in &mut self.watches {
            if watch.paths.iter().any(|it| it == path || Some(&**it) == path.parent()) {
                watch.events.push(Event::Changed(path.into()));
            }
        }
    }

    pub(super) fn forget(&mut self, program: usize) {
        self.disk.close_all(program);
        self.watches.retain(|watch| watch.program != program);
        self.socket.take_if(|(owner, ..)| *owner == program);
        self.peer_port.take_if(|(owner, _)| *owner == program);
    }
}

impl World {
    pub(super) fn boot(&mut self, master: usize) {
        let services = self.soon(500..1500);
        let machine = &mut self.masters[master];
        (machine.is_up, machine.boots, machine.starts_at) =
            (true, machine.boots + 1, Some(services));
        self.note(master, "boots");
        self.read_manifests(master);
    }

    /// For a master that has just booted.
    pub fn delay_services(&mut self, master: usize, by: Duration) {
        self.masters[master].starts_at = Some(self.now() + by);
    }

    /// It stays off until `back_at`.
    pub fn power_off(&mut self, master: usize, is_orderly: bool, back_at: Duration) {
        for program in 0..self.programs.len() {
            if self.programs[program].master == master {
                self.kill(program);
            }
        }
        let machine = &mut self.masters[master];
        machine.disk.power_off(Some(&mut self.rng).filter(|_| !is_orderly));
        (machine.is_up, machine.starts_at, machine.reboots_at) = (false, Some(back_at), None);
        machine.processes.clear();
        machine.units.clear();
        machine.kubelet.reset();
    }

    pub(super) fn tick_machine(&mut self, master: usize) {
        let (now, machine) = (self.now(), &mut self.masters[master]);
        if machine.reboots_at.is_some_and(|at| at <= now) {
            let back_at = self.soon(5_000..15_000);
            self.power_off(master, true, back_at);
        } else if machine.starts_at.take_if(|at| *at <= now).is_some() {
            if machine.is_up { self.start_services(master) } else { self.boot(master) }
        } else if machine.is_up {
            self.tick_processes(master);
            self.tick_services(master);
            self.tick_reload(master);
            self.tick_keys(master);
            self.tick_kubelet(master);
            self.tick_units(master);
            self.tick_mirrors(master);
        }
    }

    /// Edits a file as a person or an installer would.
    pub fn edit(&mut self, master: usize, path: &Path, text: &str) {
        self.masters[master].disk.now = self.wall_clock(master);
        self.masters[master].disk.install(path, text);
        self.masters[master].report_change(path);
        self.read_manifests(master);
    }
}

impl Clock for Port {
    fn now(&self) -> Timestamp {
        self.query(World::wall_clock).unwrap_or_default()
    }

    fn random(&self) -> u32 {
        self.query(|world, _| world.rng.u32(..)).unwrap_or_default()
    }
}

impl Processes for Port {
    fn find(&self, is_wanted: &dyn Fn(&[String]) -> bool) -> Vec<(u32, Vec<String>)> {
        let found = self.query(|world, master| {
            let machine = &world.masters[master];
            let is_unlisted = machine.kubelet.is_running && world.services().next().is_none();
            let kubelet = is_unlisted.then(|| (1, vec!["/usr/bin/kubelet".into()]));
            let components = machine.processes.values().filter(|it| is_wanted(&it.argv));
            let components = components.map(|it| (it.pid, it.argv.clone()));
            components.chain(kubelet.filter(|(_, argv)| is_wanted(argv))).collect()
        });
        found.unwrap_or_default()
    }

    fn status(&self, pid: u32) -> Option<ProcessStatus> {
        self.query(|world, master| {
            let started = world.masters[master].process(pid)?.1.started;
            let (age, started) = (world.now() - started, started.as_millis() as u64);
            Some(ProcessStatus { started, age, cpu_time: Duration::ZERO })
        })?
    }

    fn environment(&self, pid: u32) -> BTreeMap<String, String> {
        let process = self
            .query(|world, master| Some(world.masters[master].process(pid)?.1.environment.clone()));
        process.flatten().unwrap_or_default()
    }

    fn uid(&self, pid: u32) -> Option<u32> {
        self.status(pid).map(|_| 0)
    }

    fn pod(&self, pid: u32) -> Option<String> {
        self.query(|world, master| world.masters[master].process(pid)?.1.pod.clone())?
    }

    fn bytes_read(&self, pid: u32) -> Option<u64> {
        self.status(pid).map(|_| 0)
    }

    fn listens_on(&self, pid: u32, target: SocketAddr) -> bool {
        let listens = self.query(|world, master| {
            let (component, process) = world.masters[master].process(pid)?;
            Some(process.listens && world.component_at(target.port()) == Some(component))
        });
        listens.flatten().unwrap_or(false)
    }

    fn signal(&self, pid: u32, signal: Signal) {
        self.effect("signal", |world, master| {
            let (component, process) = world.masters[master].process(pid)?;
            if !process.is_terminating {
                world.check_stop(self.0, &[component], "signals a process");
            }
            world.terminate(master, component);
            if signal == Signal::SIGKILL {
                world.end_process(master, component, None);
            }
            Some(())
        });
    }

    fn boot_id(&self) -> String {
        self.query(|world, master| world.masters[master].boot_id()).unwrap_or_default()
    }

    fn hostname(&self) -> String {
        self.query(|world, master| world.masters[master].name.clone()).unwrap_or_default()
    }

    fn trim_memory(&self) {}
}

#[async_trait(?Send)]
impl Exec for Port {
    async fn run(&self, command: Command, input: &[u8]) -> io::Result<Output> {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let argv: Vec<String> = words.map(|word| word.to_string_lossy().into()).collect();
        tokio::time::sleep(Duration::from_millis(50)).await;
        if argv.get(2).is_some_and(|it| it == "--offline-in") {
            let (code, text) = etcd::run_tool(*self, argv[3].as_ref(), &argv[6..]).await;
            return Ok(Output {
                status: ExitStatus::from_raw(code << 8),
                stdout: text.into(),
                stderr: Vec::new(),
            });
        }
        let run = |world: &mut World, master: usize| match &*argv[0] {
            // A rehearsal in the sandbox.
            "/proc/self/exe" if argv[3].ends_with("/kubelet") && argv[4] == "--help" => {
                Ok((0, "      --max-pods int32   Number of Pods\n".into()))
            }
            "/proc/self/exe" if argv[3].ends_with("/kubelet") => {
                Ok((1, services::rehearse_kubelet(input).into()))
            }
            "/proc/self/exe" if Defect::among(&argv, "") == Some(Defect::Rejected) => {
                Ok((1, "Error: unknown flag".into()))
            }
            "/proc/self/exe" | "journalctl" | "/bin/true" => Ok((0, Vec::new())),
            "/bin/false" => Ok((1, Vec::new())),
            "/bin/cat" => {
                world.masters[master].commands.push(String::from_utf8_lossy(input).into());
                Ok((0, input.to_vec()))
            }
            "/usr/bin/alerts" => {
                let alerts = world.masters[master].disk.read("/etc/alerts");
                Ok((alerts.is_some().into(), alerts.unwrap_or_default().into()))
            }
            "/usr/bin/test" => Ok((world.test_file(master, &argv), Vec::new())),
            _ => Err(io::ErrorKind::NotFound),
        };
        let (code, stdout) = or_hang(self.query(run)).await?;
        Ok(Output { status: ExitStatus::from_raw(code << 8), stdout, stderr: Vec::new() })
    }

    async fn run_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        work();
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[async_trait(?Send)]
impl Terminal for Port {
    fn user(&self) -> String {
        "operator".into()
    }

    fn tell(&self, text: &str) {
        self.query(|world, _| world.programs[self.0].stderr += text);
    }

    fn is_interactive(&self) -> bool {
        false
    }

    fn can_redraw(&self) -> bool {
        false
    }

    async fn read_line(&self) -> Option<String> {
        None
    }

    fn interrupts(&self) -> io::Result<LocalBoxStream<'static, ()>> {
        let (sender, mut receiver) = unbounded_channel();
        self.query(|world, _| world.programs[self.0].interrupts = Some(sender));
        // A second one would end the process that runs the simulation.
        let first = stream::poll_fn(move |context| receiver.poll_recv(context)).take(1);
        Ok(first.chain(stream::pending()).boxed_local())
    }
}
