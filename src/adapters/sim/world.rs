//! All that is simulated, and the passing of its time.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use jiff::Timestamp;
use object_store::memory::InMemory;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::api::Api;
use super::etcd::{Etcd, Membership, TxnFault};
use super::faults::{Fault, Trigger};
use super::install::Setup;
use super::machine::Machine;
use super::safety::Safety;
use crate::change::Component;

/// The wall clock at the start of every run: 2030-01-01.
const EPOCH: Timestamp = Timestamp::constant(1_893_456_000, 0);

/// One of quorate's own processes: an agent or a command.
#[derive(Default)]
pub struct Program {
    pub master: usize,
    pub name: String,
    pub is_alive: bool,
    pub paused_until: Duration,
    /// For whoever drives it, to hear of its death.
    pub waker: Option<Waker>,
    pub stderr: String,
    pub interrupts: Option<UnboundedSender<()>>,
    /// The etcd that it runs in a scratch folder.
    pub(super) scratch_etcd: Option<Membership>,
}

impl Program {
    pub(super) fn new(master: usize, name: &str) -> Self {
        Self { master, name: name.into(), is_alive: true, ..Self::default() }
    }
}

pub struct World {
    pub setup: Setup,
    pub rng: fastrand::Rng,
    pub masters: Vec<Machine>,
    pub programs: Vec<Program>,
    /// Every cluster that there has ever been.
    pub etcds: Vec<Etcd>,
    pub(super) current_etcd: usize,
    /// What becomes of the next transaction that a master sends.
    pub(super) txn_faults: BTreeMap<usize, TxnFault>,
    /// For the copies of backups.
    pub bucket: Arc<InMemory>,
    pub api: Api,
    pub safety: Safety,
    /// The pairs of masters that cannot reach each other, the lower index first.
    pub cut_links: BTreeSet<(usize, usize)>,
    /// The faults that are still to strike, the next one last.
    pub triggers: Vec<Trigger>,
    /// The faults that last, each with its master and its end.
    pub(super) lasting: Vec<(Fault, usize, Duration)>,
    /// How often each fault has struck.
    pub struck: BTreeMap<&'static str, u64>,
    pub log: Vec<String>,
    /// The calls with an effect so far, each counted before and after.
    pub calls: u64,
    digest: DefaultHasher,
    began: Instant,
    /// No two readings of a clock are the same.
    clock_reads: u64,
}

impl World {
    /// The masters are installed and have just been switched on.
    pub fn new(seed: u64, setup: Setup) -> Self {
        let mut world = Self {
            rng: fastrand::Rng::with_seed(seed),
            masters: (0..setup.masters).map(Machine::new).collect(),
            setup,
            programs: Vec::new(),
            etcds: Vec::new(),
            current_etcd: 0,
            txn_faults: BTreeMap::new(),
            bucket: Arc::default(),
            api: Api::default(),
            safety: Safety::default(),
            cut_links: BTreeSet::new(),
            triggers: Vec::new(),
            lasting: Vec::new(),
            struck: BTreeMap::new(),
            log: Vec::new(),
            calls: 0,
            digest: DefaultHasher::new(),
            began: Instant::now(),
            clock_reads: 0,
        };
        world.install_etcd();
        for master in world.all() {
            world.install(master);
            world.boot(master);
        }
        world
    }

    pub fn all(&self) -> Range<usize> {
        0..self.masters.len()
    }

    /// Since the world began.
    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// A moment within this many milliseconds from now.
    pub fn soon(&mut self, millis: Range<u64>) -> Duration {
        self.now() + Duration::from_millis(self.rng.u64(millis))
    }

    pub fn wall_clock(&mut self, master: usize) -> Timestamp {
        self.clock_reads += 1;
        EPOCH + self.now() + Duration::from_nanos(self.clock_reads) + self.masters[master].skew
    }

    pub fn can_reach(&self, from: usize, to: usize) -> bool {
        self.masters[from].is_up
            && self.masters[to].is_up
            && !self.cut_links.contains(&(from.min(to), from.max(to)))
    }

    /// Whether a component serves its clients.
    pub fn works(&self, master: usize, component: Component) -> bool {
        let needs_etcd = matches!(component, Component::Etcd | Component::Apiserver);
        self.masters[master].is_ready(component) && (!needs_etcd || self.etcd_serves(master))
    }

    pub fn note(&mut self, master: usize, text: impl std::fmt::Display) {
        let line = format!("{:8.3} {} {text}", self.now().as_secs_f64(), self.masters[master].name);
        self.log.push(line);
    }

    /// It is the same for two runs only if they made the same calls at the same moments.
    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    pub(super) fn count_call(&mut self, program: usize, name: &str) {
        self.calls += 1;
        (self.now(), program, name).hash(&mut self.digest);
        self.pull_trigger(Some((program, name)));
    }

    /// Its open files are closed, and it makes no further call.
    pub fn kill(&mut self, program: usize) {
        let Program { master, is_alive, waker, .. } = &mut self.programs[program];
        *is_alive = false;
        waker.take().into_iter().for_each(Waker::wake);
        self.masters[*master].forget(program);
    }

    pub(super) fn tick(&mut self) {
        self.pull_trigger(None);
        self.end_faults(self.now());
        for master in self.all() {
            self.tick_machine(master);
        }
        self.tick_etcd();
        self.tick_elections();
        self.tick_safety();
    }
}
