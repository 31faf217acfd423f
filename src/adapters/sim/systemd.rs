//! The `Units` port: the kubelet, the host agents, and the commands that run as transient units.

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;

use super::installer::{self, Installer};
use super::{Port, World, or_hang, platform9, services};
use crate::change::Component;
use crate::ports::units::{DONE, Error, Job, Main, UnitFiles, UnitState, Units};

pub struct Unit {
    pub started: Duration,
    /// Empty for a service.
    pub argv: Vec<String>,
    /// Once its command has ended.
    pub ended: Option<Main>,
    /// How far a command with several steps has come, and since when.
    pub(super) step: (u8, Duration),
}

impl World {
    pub(super) fn start_services(&mut self, master: usize) {
        let installer = self.setup.installer;
        installer.enabled_units().iter().for_each(|unit| self.start_service(master, unit));
        self.services().for_each(|(_, unit)| self.start_service(master, &unit));
    }

    fn has_unit(&self, unit: &str) -> bool {
        self.setup.installer.has_unit(unit) || self.service_in(unit).is_some()
    }

    pub fn is_held(&self, master: usize, unit: &str) -> bool {
        self.masters[master]
            .disk
            .read(format!("/etc/systemd/system/{unit}.d/50-quorate-hold.conf"))
            .is_some()
    }

    pub fn start_service(&mut self, master: usize, name: &str) {
        if !self.is_held(master, name) && !self.masters[master].units.contains_key(name) {
            self.start_unit(master, name, Vec::new());
            match self.service_in(name) {
                Some(component) => self.start_main_process(master, component),
                None => {
                    self.masters[master].kubelet.is_running |=
                        name == self.setup.installer.kubelet()
                }
            }
        }
    }

    fn start_unit(&mut self, master: usize, name: &str, argv: Vec<String>) {
        self.note(master, format_args!("starts {name} {}", argv.join(" ")));
        let unit = Unit { started: self.now(), argv, ended: None, step: (0, self.now()) };
        self.masters[master].units.insert(name.into(), unit);
    }

    pub fn stop_unit(&mut self, master: usize, name: &str) {
        self.masters[master].units.remove(name);
        self.service_in(name)
            .into_iter()
            .for_each(|it| self.end_process(master, it, Some("stopping")));
        if name == self.setup.installer.kubelet() {
            self.masters[master].kubelet.reset();
        }
    }

    /// The script ends in `exec` and its words, of which a job's first four are a wrapper.
    fn run_script(&mut self, program: usize, master: usize, name: &str, script: &Path) {
        let script = self.masters[master].disk.read(script).unwrap_or_default();
        let line =
            script.lines().last().and_then(|line| line.strip_prefix("exec '")?.strip_suffix('\''));
        let mut argv: Vec<String> =
            line.unwrap_or("/bin/false").split("' '").map(Into::into).collect();
        if argv[0] == "/bin/sh" && argv.len() > 4 {
            self.masters[master].disk.install(&argv[3], "");
            argv.drain(..4);
        }
        if argv == platform9::RESTART {
            self.check_restart_command(program);
        }
        self.masters[master].commands.push(argv.join(" "));
        self.start_unit(master, name, argv);
    }

    pub(super) fn tick_units(&mut self, master: usize) {
        let units = self.masters[master].units.iter();
        let running = units.filter(|(_, unit)| !unit.argv.is_empty() && unit.ended.is_none());
        for name in Vec::from_iter(running.map(|(name, _)| name.clone())) {
            let ended = self.advance_command(master, &name).map(Main::Exited);
            self.masters[master].units.get_mut(&name).unwrap().ended = ended;
        }
        if self.setup.installer == Installer::Platform9 {
            self.tick_nodelet(master);
        }
    }

    /// The exit code, once there is one.
    fn advance_command(&mut self, master: usize, name: &str) -> Option<i32> {
        let unit = &self.masters[master].units[name];
        let (age, argv) = (self.now() - unit.started, unit.argv.clone());
        match Vec::from_iter(argv.iter().map(String::as_str))[..] {
            ref words if words == platform9::RESTART => self.advance_restart(master, name),
            [installer::NODELETD, ..] => {
                Some(Component::CONTROL_PLANE.iter().any(|it| !self.works(master, *it)).into())
            }
            ["/bin/sleep", seconds] => (age.as_secs() >= seconds.parse().unwrap()).then_some(0),
            ["/usr/bin/test", ..] => Some(self.test_file(master, &argv)),
            ["/usr/bin/balancer", action] => {
                self.masters[master].is_in_pool = action == "put-back";
                Some(0)
            }
            ["/bin/true" | "/usr/bin/sudo", ..] => Some(0),
            _ => Some(1),
        }
    }

    /// `test -e FILE` or `test ! -e FILE`.
    pub(super) fn test_file(&self, master: usize, argv: &[String]) -> i32 {
        let exists = self.masters[master].disk.find(argv[argv.len() - 1].as_ref()).is_ok();
        (exists == (argv[1] == "!")).into()
    }
}

impl Port {
    async fn ask_systemd<T>(self, ask: impl FnOnce(&mut World, usize) -> T) -> Result<T, Error> {
        tokio::time::sleep(Duration::from_millis(1)).await;
        Ok(or_hang(self.query(ask)).await)
    }

    async fn tell_systemd<T>(
        self,
        name: &str,
        act: impl FnOnce(&mut World, usize) -> T,
    ) -> Result<T, Error> {
        let result = or_hang(self.effect(name, act)).await;
        tokio::time::sleep(Duration::from_millis(20)).await;
        Ok(result)
    }
}

#[async_trait(?Send)]
impl Units for Port {
    async fn state(&self, unit: &str) -> Result<UnitState, Error> {
        self.ask_systemd(|world, master| match world.masters[master].units.get(unit) {
            Some(Unit { ended: None | Some(Main::Exited(0)), .. }) => UnitState::Running,
            None if !world.has_unit(unit) => UnitState::Missing,
            None if world.masters[master].starts_at.is_some()
                && world.setup.installer.enabled_units().contains(&unit) =>
            {
                UnitState::Running
            }
            _ => UnitState::Stopped,
        })
        .await
    }

    async fn main(&self, unit: &str) -> Result<Option<Main>, Error> {
        self.ask_systemd(|world, master| {
            let machine = &world.masters[master];
            let has_exited =
                world.service_in(unit).is_some_and(|it| !machine.processes.contains_key(&it));
            let unit = machine.units.get(unit)?;
            Some(
                unit.ended
                    .or(has_exited.then_some(Main::Exited(1)))
                    .unwrap_or(Main::Running { age: world.now() - unit.started }),
            )
        })
        .await
    }

    async fn files(&self, unit: &str) -> Result<Option<UnitFiles>, Error> {
        let files = |component| UnitFiles {
            paths: vec![services::unit_file(component).into()],
            are_stale: false,
        };
        self.ask_systemd(|world, _| world.service_in(unit).map(files)).await
    }

    async fn of_process(&self, pid: u32) -> Result<Option<String>, Error> {
        self.ask_systemd(|world, master| {
            let (component, _) = world.masters[master].process(pid)?;
            world.services().find(|(it, _)| *it == component).map(|(_, unit)| unit)
        })
        .await
    }

    async fn run_job(&self, unit: &str, job: Job<'_>) -> Result<String, Error> {
        let act = |world: &mut World, master: usize| {
            let exists = world.masters[master].units.contains_key(unit) || world.has_unit(unit);
            if let (Job::Stop | Job::Restart, Some(component)) = (job, world.service_in(unit)) {
                world.check_stop(self.0, &[component], "stops a service");
            }
            match (job, exists) {
                (Job::RunScript(script), false) => world.run_script(self.0, master, unit, script),
                (Job::RunScript(_), true) => return Err(format!("{unit} exists already")),
                (_, false) => return Err(format!("{unit} was not found")),
                (Job::Start, _) => world.start_service(master, unit),
                (Job::Stop, _) => world.stop_unit(master, unit),
                (Job::Restart, _) => {
                    world.stop_unit(master, unit);
                    world.start_service(master, unit);
                }
            }
            Ok(DONE.into())
        };
        self.tell_systemd("job", act).await?.map_err(|reason| Error::Bus(reason.into()))
    }

    async fn kill(&self, unit: &str) -> Result<(), Error> {
        let kill = |world: &mut World, master: usize| {
            let unit = world.masters[master].units.get_mut(unit);
            unit.into_iter().for_each(|unit| _ = unit.ended.get_or_insert(Main::Killed(9)));
        };
        self.tell_systemd("kill", kill).await
    }

    async fn reset(&self, unit: &str) {
        let reset = |world: &mut World, master: usize| {
            let has_failed = |it: &Unit| it.ended.is_some_and(|main| main != Main::Exited(0));
            world.masters[master].units.retain(|name, it| name != unit || !has_failed(it));
        };
        let _ = self.tell_systemd("reset", reset).await;
    }

    async fn reload(&self) -> Result<(), Error> {
        self.tell_systemd("reload", |_, _| ()).await
    }

    async fn reboot(&self) -> Result<(), Error> {
        let reboot = |world: &mut World, master: usize| {
            world.check_stop(self.0, &Component::CONTROL_PLANE, "reboots");
            world.masters[master].reboots_at = Some(world.soon(200..2000));
        };
        self.tell_systemd("reboot", reboot).await
    }
}
