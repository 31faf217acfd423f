//! What a scenario is written with: masters, commands, changes and waits.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Index;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
pub use serde_json::{Value, json};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

pub use crate::adapters::sim::{Defect, Fault, Setup, World, with};
pub use crate::change::Component::{self, Apiserver, ControllerManager, Etcd, Scheduler};
pub use crate::simulation::cluster::until;
use crate::simulation::cluster::{agent_of, simulate};
pub use crate::simulation::command::{Command, Output};

pub const M1: Host = Host(0);
pub const M2: Host = Host(1);
pub const M3: Host = Host(2);
pub const STATE: &str = "/var/lib/quorate";
pub const LOCK: &str = "/quorate/state/lock";
pub const FOR_EVER: Duration = Duration::from_secs(1 << 20);
/// In simulated time.
const DEADLINE: Duration = Duration::from_secs(15 * 60);

pub fn scenario(setup: Setup, script: impl AsyncFnOnce()) {
    let seed = std::env::var("SCENARIO_SEED").map_or(0, |seed| seed.parse().unwrap());
    let world = simulate(seed, setup, script);
    let violations = &world.safety.violations;
    assert!(violations.is_empty(), "{}\n{violations:#?}", world.log.join("\n"));
}

/// As `scenario`, with no agent running, so that a command does its own work and nothing recovers.
pub fn without_agents(setup: Setup, script: impl AsyncFnOnce()) {
    scenario(setup, async || {
        all().for_each(|host| host.set_agent(false));
        // Their registrations expire.
        sleep(Duration::from_secs(30)).await;
        Box::pin(script()).await;
    });
}

/// The first answer that `ask` gives.
pub async fn wait_for<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        match ask().await {
            Some(answer) => return answer,
            None => assert!(began.elapsed() < DEADLINE, "waited in vain for {what}"),
        }
        sleep(Duration::from_millis(200).max(began.elapsed() / 20)).await;
    }
}

pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for(what, async || condition().await.then_some(())).await;
}

/// Becomes true if the condition holds at any moment from now on.
pub fn ever(condition: impl Fn(&World) -> bool + 'static) -> Rc<Cell<bool>> {
    let has_held = Rc::new(Cell::new(false));
    let shared = has_held.clone();
    spawn_local(async move { shared.set(until(1 << 20, |world| condition(world)).await) });
    has_held
}

pub fn all() -> impl Iterator<Item = Host> {
    with(|world| world.all()).map(Host)
}

pub fn each<T>(look: impl FnMut(Host) -> T) -> Vec<T> {
    all().map(look).collect()
}

pub async fn leader(component: Component) -> Host {
    let find = async || all().find(|host| with(|world| world.leads(host.0, component)));
    wait_for("a leader", find).await
}

/// Fails unless one copy keeps the lead for half a minute.
pub async fn steady_leader(component: Component) -> Host {
    let keeps = async || {
        let first = leader(component).await;
        (!until(30, |world| !world.leads(first.0, component)).await).then_some(first)
    };
    wait_for("a steady leader", keeps).await
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is no list"))
}

/// One field of each item.
pub fn column(list: &Value, key: &str) -> Vec<Value> {
    items(list).iter().map(|item| item[key].clone()).collect()
}

pub fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

pub fn contains(value: &Value, text: &str) -> bool {
    value.as_str().is_some_and(|whole| whole.contains(text))
}

/// A master, by its index.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Host(pub usize);

/// All that a change which came to nothing must leave as it was.
#[derive(Debug, PartialEq)]
pub struct Configuration {
    /// Every file beside the manifests too, each with its mode.
    files: BTreeMap<PathBuf, (Option<String>, u32)>,
    arguments: Vec<Vec<String>>,
    /// Whether each runs, and whether it is held.
    units: Vec<(bool, bool)>,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "m{}", self.0 + 1)
    }
}

impl Host {
    pub fn named(name: &Value) -> Self {
        all()
            .find(|host| *name == host.to_string())
            .unwrap_or_else(|| panic!("{name} is no master"))
    }

    pub fn others(self) -> impl Iterator<Item = Self> {
        all().filter(move |host| *host != self)
    }

    pub fn start(self, line: impl ToString) -> Command {
        Command::start(self.0, &line.to_string())
    }

    pub async fn run(self, line: impl ToString) -> Output {
        self.start(line).ended().await
    }

    /// Starts a command, and returns once it is proving the component.
    pub async fn start_until_proof(self, line: impl ToString, component: Component) -> Command {
        let command = self.start(line);
        command.prints(&format!("prove {component}")).await;
        command
    }

    pub async fn lock(self) -> Value {
        self.run("lock status").await.exits(0).json
    }

    pub async fn is_lock_free(self) -> bool {
        self.lock().await["state"] == "free"
    }

    /// Oldest first.
    pub async fn runs(self) -> Vec<Value> {
        items(&self.run("history").await.exits(0)["runs"]).to_vec()
    }

    pub async fn runs_of(self, rollout: &Output) -> Value {
        self.runs().await.into_iter().filter(|run| run["rollout"] == rollout["id"]).collect()
    }

    /// The first master of the newest rollout that is in this state, with this in its detail.
    pub async fn wait_for_master(self, state: &str, detail: &str) -> Self {
        let find = async || {
            let status = self.run("rollout status").await;
            let fits = |row: &&Value| row["state"] == state && contains(&row["detail"], detail);
            Some(Self::named(&status["masters"].as_array()?.iter().find(fits)?["node"]))
        };
        wait_for(&format!("a master that is {state} {detail}"), find).await
    }

    /// Switching it off kills it.
    pub fn set_agent(self, is_on: bool) {
        with(|world| {
            world.masters[self.0].runs_agent = is_on;
            agent_of(world, self.0).filter(|_| !is_on).map(|agent| world.kill(agent))
        });
    }

    pub fn strike(self, fault: Fault, lasts: Duration) {
        with(|world| world.strike(fault, self.0, None, lasts));
    }

    pub fn read(self, path: &str) -> Option<String> {
        with(|world| world.masters[self.0].disk.read(path))
    }

    pub fn exists(self, path: &str) -> bool {
        with(|world| world.masters[self.0].disk.find(path.as_ref()).is_ok())
    }

    pub fn write(self, path: &str, text: &str) {
        with(|world| world.edit(self.0, path.as_ref(), text));
    }

    pub fn remove(self, path: &str) {
        with(|world| world.masters[self.0].disk.remove(path.as_ref(), Some(false))).unwrap();
    }

    pub fn configure(self, settings: &str) {
        self.write("/etc/quorate/config.d/test.yaml", settings);
    }

    /// Writes a change file, and returns the arguments that name it.
    pub fn change_file(self, name: &str, edits: Value) -> String {
        self.change_file_with(name, json!({"edits": edits}))
    }

    pub fn change_file_with(self, name: &str, mut change: Value) -> String {
        (change["apiVersion"], change["kind"]) = ("quorate/v1".into(), "Change".into());
        change["name"] = name.into();
        self.write(&format!("/root/changes/{name}.yaml"), &change.to_string());
        format!("-f /root/changes/{name}.yaml")
    }

    /// What the file that quorate edits says, or nothing while it is set aside.
    pub fn manifest(self, component: Component) -> String {
        self.read(&manifest_path(component)).unwrap_or_default()
    }

    pub fn set_manifest(self, component: Component, text: &str) {
        self.write(&manifest_path(component), text);
    }

    pub fn arguments(self, component: Component) -> Vec<String> {
        with(|world| Some(world.masters[self.0].processes.get(&component)?.argv.clone()))
            .unwrap_or_default()
    }

    pub fn variable(self, component: Component, name: &str) -> Option<String> {
        with(|world| {
            world.masters[self.0].processes.get(&component)?.environment.get(name).cloned()
        })
    }

    pub fn works(self, component: Component) -> bool {
        with(|world| world.works(self.0, component))
    }

    pub fn pids(self) -> Vec<u32> {
        with(|world| world.masters[self.0].processes.values().map(|it| it.pid).collect())
    }

    pub fn configuration(self) -> Configuration {
        with(|world| {
            let (machine, installer) = (&world.masters[self.0], world.setup.installer);
            let paths = machine.disk.list(installer.source(Apiserver).parent().unwrap()).unwrap();
            let file = |path: PathBuf| {
                let mode = machine.disk.metadata(machine.disk.find(&path).unwrap()).mode;
                (path.clone(), (machine.disk.read(path), mode))
            };
            let unit =
                |unit: &&str| (machine.units.contains_key(*unit), world.is_held(self.0, unit));
            Configuration {
                files: paths.into_iter().map(file).collect(),
                arguments: machine.processes.values().map(|it| it.argv.clone()).collect(),
                units: installer.enabled_units().iter().map(unit).collect(),
            }
        })
    }
}

fn manifest_path(component: Component) -> String {
    with(|world| world.setup.installer.source(component).to_string_lossy().into())
}

impl Command {
    pub async fn ended(self) -> Output {
        timeout(DEADLINE, self.output()).await.expect("it does not end").expect("it was killed")
    }

    pub async fn prints(&self, text: &str) {
        let has_printed = |world: &mut World| world.programs[self.port.0].stderr.contains(text);
        assert!(until(DEADLINE.as_secs(), has_printed).await, "it never prints `{text}`");
    }
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: u8) -> Self {
        assert_eq!(self.exit, code, "{}", self.text);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.text.contains(text), "`{text}` is not in:\n{}", self.text);
        self
    }

    /// Of a rollout's masters, sorted.
    pub fn states(&self) -> Vec<Value> {
        let mut states = column(&self["masters"], "state");
        states.sort_by_key(Value::to_string);
        states
    }
}

impl Index<&str> for Output {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        &self.json[key]
    }
}

/// A change of one flag. It is displayed as the arguments that ask for it.
#[derive(Clone)]
pub struct Flag {
    pub component: Component,
    pub name: String,
    pub value: String,
}

impl Flag {
    /// Each has a name of its own.
    pub fn good(component: Component) -> Self {
        let name = format!("sim-{}", with(|world| world.rng.u32(..)));
        Self { component, name, value: "good".into() }
    }

    pub fn bad(component: Component, defect: Defect) -> Self {
        Self { value: defect.to_string(), ..Self::good(component) }
    }

    pub fn argument(&self) -> String {
        format!("--{}={}", self.name, self.value)
    }

    /// As an item of a change file's `edits`.
    pub fn edit(&self) -> Value {
        json!({"component": self.component.name(), "flags": {"set": {&self.name: self.value}}})
    }

    pub fn runs_on(&self, host: Host) -> bool {
        host.arguments(self.component).contains(&self.argument())
    }

    /// On how many masters it runs.
    pub fn count(&self) -> usize {
        all().filter(|host| self.runs_on(*host)).count()
    }

    pub fn add_by_hand(&self, host: Host) {
        let first = format!("    - {}\n", self.component);
        let with_flag = format!("{first}    - {}\n", self.argument());
        host.set_manifest(
            self.component,
            &host.manifest(self.component).replace(&first, &with_flag),
        );
    }
}

impl fmt::Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "--component {} --set-flag {}", self.component, self.argument())
    }
}
