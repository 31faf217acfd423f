//! Noticing that a manifest or a side file is written, and whether an installer is the writer.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use notify::event::{AccessKind, EventKind, EventKindMask};
use notify::{Config, Event, RecommendedWatcher, RecursiveMode, Watcher};

use crate::agent::Agent;
use crate::host::{files, process};
use crate::plan::desired::DesiredChange;
use crate::profile::Profile;
use crate::run::master::Master;

const PROGRAM_FOLDERS: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/opt/bin"];
/// A program that runs for longer than this is found among the processes.
const SHORT_RUN: Duration = Duration::from_secs(10);

/// By path, a manifest as an installer wrote it.
pub type Written = BTreeMap<PathBuf, String>;

#[derive(Default)]
pub struct Watch {
    watcher: Option<RecommendedWatcher>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
struct Seen {
    /// When an installer's program was opened, unless it has been closed since. One that writes a
    /// manifest and ends is gone before its process can be looked for, but events keep their order.
    started: Option<Instant>,
    written: Written,
}

/// The manifests and the templates.
pub fn places(profile: &Profile) -> impl Iterator<Item = &PathBuf> {
    profile.templates().chain([&profile.manifests])
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watch {
    /// A restart may replace a folder, and a package a program. What cannot be watched is left to
    /// the rescan.
    pub fn renew<'a>(
        &mut self,
        agent: &Agent,
        master: &Master,
        changes: impl IntoIterator<Item = &'a DesiredChange>,
    ) {
        let (profile, runs) = (master.profile(), master.settings.state_dir.join("runs"));
        let names = profile.installer.programs.clone();
        let programs =
            names.iter().flat_map(|name| PROGRAM_FOLDERS.map(|it| Path::new(it).join(name)));
        let programs: BTreeSet<_> = programs.flat_map(|path| path.canonicalize()).collect();
        let manifests: Vec<_> = places(profile).cloned().collect();
        let decided = changes.into_iter().flat_map(|desired| &desired.footprint.files);
        let side: BTreeSet<_> =
            decided.map(|file| file.path.clone()).filter(|it| !it.is_dir()).collect();
        let folder = |path: &PathBuf| {
            if path.is_dir() { Some(path.clone()) } else { path.parent().map(Into::into) }
        };
        let folders = manifests.iter().chain(&side).filter_map(folder).chain([runs.clone()]);
        let watched: BTreeSet<_> = folders.chain(programs.iter().cloned()).collect();

        let (seen, rescan) = (self.seen.clone(), agent.rescan.clone());
        let on_event = move |event: notify::Result<Event>| {
            let Ok(Event { kind, paths, .. }) = event else { return rescan.notify_one() };
            let mut seen = lock(&seen);
            for path in paths {
                let is_manifest =
                    manifests.iter().any(|it| path == *it || path.parent() == Some(it));
                match kind {
                    EventKind::Access(how) if programs.contains(&path) => {
                        seen.started = matches!(how, AccessKind::Open(_)).then(Instant::now);
                    }
                    EventKind::Access(_) => {}
                    _ if is_manifest => {
                        if seen.started.is_some_and(|at| at.elapsed() < SHORT_RUN)
                            || names.iter().any(|name| process::is_running(name))
                        {
                            seen.written.extend(files::read(&path).map(|text| (path, text)));
                        }
                        rescan.notify_one();
                    }
                    _ if side.contains(&path) || path.starts_with(&runs) => rescan.notify_one(),
                    _ => {}
                }
            }
        };
        let config = Config::default().with_event_kinds(EventKindMask::ALL);
        // The old one goes only now, so that no write falls between the two.
        self.watcher = RecommendedWatcher::new(on_event, config).ok().map(|mut watcher| {
            watched.iter().for_each(|path| _ = watcher.watch(path, RecursiveMode::NonRecursive));
            watcher
        });
    }

    pub fn installer_wrote(&self) -> Written {
        lock(&self.seen).written.clone()
    }

    pub fn forget(&self, dealt_with: &Written) {
        lock(&self.seen).written.retain(|path, text| dealt_with.get(path) != Some(text));
    }
}
