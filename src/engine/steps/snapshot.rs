//! A verified snapshot of etcd, before its own manifest changes.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};

use super::Executor;
use crate::cause;
use crate::change::Component;
use crate::checks::preflight::refusal;
use crate::checks::snapshot_space::{self, SnapshotSpace};
use crate::host::files;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::plan::Plan;
use crate::ports::Fs;
use crate::ports::fs::Open;
use crate::protocol::run::event::{Event, Fault};

impl Master {
    pub fn wants_snapshot(&self, plan: &Plan) -> bool {
        let edits_etcd = |stage: &crate::plan::Stage| {
            stage.restarts.contains(&Component::Etcd)
                && (plan.files.iter().any(|file| stage.paths.contains(&file.path))
                    || plan.services.contains_key(&Component::Etcd) && !stage.paths.is_empty())
        };
        self.settings.snapshots > 0 && plan.stages.iter().any(edits_etcd)
    }
}

impl Executor<'_> {
    /// A repair goes ahead even if no snapshot can be saved.
    pub(super) async fn snapshot(
        &self,
        run: &mut Run,
        node: &Node,
        is_etcd_healthy: bool,
    ) -> Result<(), Fault> {
        self.log.detail("saving a snapshot of etcd");
        let (start, store, kept) = (&run.start, &self.master.store, self.master.settings.snapshots);
        let repairs = run.policy().may_skip_snapshot(is_etcd_healthy);
        let (folder, draft) = (store.snapshots(), store.snapshot_draft());
        let path = folder.join(format!("{:06}-{}.db", start.sequence, start.run));
        let saved = async {
            let check = SnapshotSpace::measure(self.master, node).await?.check();
            // A repair never risks filling the disk for a snapshot, even if that check was
            // accepted.
            let check = if repairs { check } else { start.options.apply_accepted_guards(check) };
            if let Some(fault) = refusal([&check].into_iter().filter(|check| check.blocks())) {
                return Err(fault.message);
            }
            let prepared = snapshot_space::prune_before_saving(self.master.env.fs, &folder, kept);
            prepared.map_err(|error| cause::chain(&error))?;
            save(node, &draft, &path).await
        };
        let saved = saved.await;
        files::remove(self.master.env.fs, &draft)?;
        match saved {
            Ok(()) => {
                snapshot_space::prune(self.master.env.fs, &folder, &path, kept)?;
                self.log.note(&format!("saved and verified {}", path.display()));
                run.record(Event::Snapshot { path })?;
            }
            Err(reason) if repairs => {
                let reason = reason.lines().next().unwrap_or_default();
                self.log.note(&format!("continuing without a snapshot of etcd: {reason}"))
            }
            Err(reason) => {
                let advice = "Fix that, or set `snapshots: 0` in /etc/quorate/config.yaml.";
                return Err(Fault::refusal(format!(
                    "cannot save a snapshot of etcd: {reason}\n{advice}"
                )));
            }
        }
        Ok(())
    }
}

pub async fn save(node: &Node, draft: &Path, path: &Path) -> Result<(), String> {
    let (etcd, describe) = (node.etcd.clone()?, |error: io::Error| cause::chain(&error));
    let source = &snapshot_space::source_member(&etcd).await?;
    let fs = node.env.fs;
    let mut file = files::create_fresh(fs, draft).map_err(describe)?;
    etcd.snapshot(source, &mut file).await?;
    let (draft, path): (PathBuf, PathBuf) = (draft.into(), path.into());
    let keep = move || {
        file.sync()?;
        verify(fs, &draft)?;
        fs.rename(&draft, &path)?;
        files::sync_parent(fs, &path)
    };
    node.env.exec.off_thread(keep).await.map_err(describe)
}

/// etcd ends a snapshot with the SHA-256 of the rest.
fn verify(fs: &dyn Fs, path: &Path) -> io::Result<()> {
    let mut file = fs.open(path, Open::Read)?;
    let length = file.metadata()?.len.saturating_sub(SHA256_OUTPUT_LEN as u64);
    let (mut body, mut hash, mut block) =
        ((&mut file).take(length), Context::new(&SHA256), vec![0; 1 << 16]);
    while let count @ 1.. = body.read(&mut block)? {
        hash.update(&block[..count]);
    }
    let mut claimed = Vec::new();
    file.read_to_end(&mut claimed)?;
    if length == 0 || claimed != hash.finish().as_ref() {
        return Err(io::Error::other("it does not match its own checksum"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::adapters::ENV;

    #[test]
    fn a_snapshot_that_is_cut_short_or_altered_is_not_accepted() {
        let folder = tempfile::tempdir().unwrap();
        let body = vec![7; 100_000];
        let whole = [&body, ring::digest::digest(&SHA256, &body).as_ref()].concat();
        let altered = [&[8], &whole[1..]].concat();
        for (bytes, good) in
            [(&whole[..], true), (&whole[..90_000], false), (&altered, false), (&[], false)]
        {
            fs::write(folder.path().join("s"), bytes).unwrap();
            assert_eq!(verify(ENV.fs, &folder.path().join("s")).is_ok(), good);
        }
    }
}
