//! Noticing that a manifest or a side file is written, and whether an installer is the writer.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::agent::Agent;
use crate::host::{files, process};
use crate::observe::master::Master;
use crate::plan::Facts;
use crate::plan::desired::DesiredChange;
use crate::plan::footprint::ManagedSetting;
use crate::ports::fs::Event;
use crate::profile::Profile;

const PROGRAM_DIRECTORIES: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/opt/bin"];
/// A program that runs for longer than this is found among the processes.
const ATTRIBUTION_TIMEOUT: Duration = Duration::from_secs(10);

/// By path, a file as an installer wrote it.
pub type InstallerWrites = BTreeMap<PathBuf, String>;

#[derive(Default)]
pub struct Watch {
    watcher: Option<Box<dyn Any>>,
    writes: Arc<Mutex<ObservedWrites>>,
    /// The files other than manifests that hold edited settings.
    edited: BTreeSet<PathBuf>,
}

#[derive(Default)]
struct ObservedWrites {
    /// Writes during which no installer process was found. An installer may exit right after a
    /// write, before it can be found, but the order of the file events still identifies it.
    unattributed: BTreeMap<PathBuf, (Instant, String)>,
    by_installer: InstallerWrites,
}

impl ObservedWrites {
    fn note_write(&mut self, path: PathBuf, text: String, is_installer_running: bool) {
        match is_installer_running {
            true => _ = self.by_installer.insert(path, text),
            false => _ = self.unattributed.insert(path, (Instant::now(), text)),
        }
    }

    /// Records that an installer's executable was opened or closed. If it is closed after a write,
    /// and was not opened in between, it was running during the write. Events before the write
    /// prove nothing: kubeadm opens and closes its own executable as it starts. Returns `true` if a
    /// write has turned out to be an installer's.
    fn note_program(&mut self, was_opened: bool) -> bool {
        let mut own = std::mem::take(&mut self.unattributed);
        own.retain(|_, (at, _)| !was_opened && at.elapsed() < ATTRIBUTION_TIMEOUT);
        let needs_rescan = !own.is_empty();
        self.by_installer.extend(own.into_iter().map(|(path, (_, text))| (path, text)));
        needs_rescan
    }
}

/// The manifests and the templates.
pub fn manifest_paths(profile: &Profile) -> impl Iterator<Item = &PathBuf> {
    profile.templates().chain([&profile.manifests])
}

fn lock(seen: &Mutex<ObservedWrites>) -> MutexGuard<'_, ObservedWrites> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watch {
    /// Recreates the watches, because a restart may replace a directory and a package upgrade may
    /// replace a program. The periodic rescan covers what cannot be watched.
    pub fn renew<'a>(
        &mut self,
        agent: &Agent,
        master: &Master,
        changes: impl IntoIterator<Item = &'a DesiredChange>,
    ) {
        let (profile, runs) = (master.profile(), master.settings.state_dir.join("runs"));
        let names = profile.installer.programs.clone();
        let programs =
            names.iter().flat_map(|name| PROGRAM_DIRECTORIES.map(|it| Path::new(it).join(name)));
        let programs: BTreeSet<_> =
            programs.flat_map(|path| master.env.fs.canonicalize(&path)).collect();
        let manifests: Vec<_> = manifest_paths(profile).chain(&self.edited).cloned().collect();
        let decided = changes.into_iter().flat_map(|desired| &desired.footprint.files);
        let side: BTreeSet<_> =
            decided.map(|file| file.path.clone()).filter(|it| !master.env.fs.is_dir(it)).collect();
        let folder = |path: &PathBuf| {
            if master.env.fs.is_dir(path) {
                Some(path.clone())
            } else {
                path.parent().map(Into::into)
            }
        };
        let folders = manifests.iter().chain(&side).chain([&runs]).filter_map(folder);
        let watched: BTreeSet<_> = folders.chain(programs.iter().cloned()).collect();

        let (seen, rescan, env) = (self.writes.clone(), agent.rescan.clone(), master.env);
        let on_event = move |event: Event| {
            let is_manifest =
                |path: &PathBuf| manifests.iter().any(|it| path == it || path.parent() == Some(it));
            let needs_rescan = match event {
                Event::Opened(path) => programs.contains(&path) && lock(&seen).note_program(true),
                Event::Closed(path) => programs.contains(&path) && lock(&seen).note_program(false),
                Event::Changed(path) if is_manifest(&path) => {
                    let mut seen = lock(&seen);
                    let is_running =
                        names.iter().any(|name| process::is_running(env.processes, name));
                    if let Ok(text) = files::read(env.fs, &path) {
                        seen.note_write(path, text, is_running);
                    }
                    true
                }
                Event::Changed(path) => side.contains(&path) || path.starts_with(&runs),
                Event::Overflow => true,
            };
            if needs_rescan {
                rescan.notify_one();
            }
        };
        // The old watcher is dropped only after the new one exists, so that no write is missed.
        self.watcher = Some(env.fs.watch(&Vec::from_iter(watched), Box::new(on_event)));
    }

    /// Finds the files of the edited services, and the edited configuration files. Returns whether
    /// they are others than before.
    pub fn find_edited_files(&mut self, changes: &[DesiredChange], facts: Option<&Facts>) -> bool {
        let mut found = BTreeSet::new();
        for (facts, desired) in
            facts.iter().flat_map(|facts| changes.iter().map(move |it| (facts, it)))
        {
            for ManagedSetting { component, setting, .. } in &desired.footprint.settings {
                found.extend(
                    facts.service(*component).into_iter().flat_map(|it| it.launch.files.clone()),
                );
                found.extend(
                    setting.config().and_then(|field| facts.document_path(*component, field).ok()),
                );
            }
        }
        std::mem::replace(&mut self.edited, found) != self.edited
    }

    pub fn installer_writes(&self) -> InstallerWrites {
        lock(&self.writes).by_installer.clone()
    }

    pub fn forget(&self, dealt_with: &InstallerWrites) {
        lock(&self.writes).by_installer.retain(|path, text| dealt_with.get(path) != Some(text));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an event: the program is opened or closed, or a manifest is written.
    fn is_installers(events: &str) -> bool {
        let mut seen = ObservedWrites::default();
        for event in events.chars() {
            match event {
                'w' => seen.note_write(PathBuf::new(), String::new(), false),
                other => _ = seen.note_program(other == 'o'),
            }
        }
        !seen.by_installer.is_empty()
    }

    #[test]
    fn a_write_is_an_installers_only_if_its_program_was_open_at_the_time() {
        assert_eq!(["oocwc", "ocwc", "owc"].map(is_installers), [true; 3]);
        assert_eq!(["w", "ooccw", "woocc", "ocwoc"].map(is_installers), [false; 4]);
    }
}
