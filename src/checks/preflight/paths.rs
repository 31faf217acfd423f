//! Checks the paths in flags, by following them through the container's mounts to the host's files
//! as they will be after the change.

use std::path::{Path, PathBuf};

use crate::change::{Component, Guard};
use crate::checks::{Check, CheckId, Verdict};
use crate::manifest::{Container, Mount, Pod, has_placeholder};
use crate::plan::{Intended, SideEdit};
use crate::ports::Env;
use crate::ports::fs::Kind;

const OUTPUT_FLAGS: [&str; 7] =
    ["audit-log-path", "cert-dir", "data-dir", "log-dir", "log-file", "log-outputs", "wal-dir"];
/// The values of an output flag that are not paths.
const STREAM_NAMES: [&str; 6] = ["", "-", "default", "stderr", "stdout", "systemd/journal"];
/// The suffixes of flags that name a file to read.
const INPUT_FLAG_SUFFIXES: [&str; 5] =
    ["file", "config", "-certificate", "-key", "-certificate-authority"];

pub fn is_output(flag: &str) -> bool {
    OUTPUT_FLAGS.contains(&flag)
}

pub struct Paths<'a> {
    pub env: Env,
    pub component: Component,
    pub intended: &'a Intended,
    pub side: &'a [SideEdit],
    /// Whether the running container has a path. `None` if none runs.
    pub exists_in_container: &'a dyn Fn(&str) -> Option<bool>,
}

fn check(verdict: Verdict, summary: String) -> Check {
    Check::new(CheckId::Paths, verdict, summary)
}

impl Paths<'_> {
    /// Checks only the paths and mounts that the change affects: the rest are known to work.
    pub fn checks(&self) -> Vec<Check> {
        let Intended { old_pod: was, pod, flags, changed, .. } = self.intended;
        let Some(container) = pod.container(self.component) else { return Vec::new() };
        let values = flags.all().iter().flat_map(|flag| {
            // `--tls-sni-cert-key` has host names after its file names.
            let files = flag.value.split_once(':').filter(|_| flag.name == "tls-sni-cert-key");
            files.map_or(&*flag.value, |(files, _)| files).split(',').map(|path| (&flag.name, path))
        });
        let paths = values.filter(|(name, path)| {
            let is_written = is_output(name) && !STREAM_NAMES.contains(path);
            (path.starts_with('/') || is_written) && !has_placeholder(path)
        });
        let affected = paths.filter(|(name, path)| {
            let removed =
                |file: PathBuf| self.planned_edit(&file).is_some_and(|e| e.after.is_none());
            changed.contains(*name)
                || self.host_location(was, path) != self.host_location(pod, path)
                || pod.host_path(container, path).is_some_and(removed)
        });
        let of_flags = affected.filter_map(|(name, path)| match is_output(name) {
            true => self.check_output(container, name, path),
            false => self.check_input(container, name, path),
        });
        of_flags
            .chain(container.mounts.iter().filter_map(|m| self.check_mount(container, m)))
            .collect()
    }

    /// Where a path is on the host, and whether it is read-only.
    fn host_location(&self, pod: &Pod, path: &str) -> Option<(PathBuf, bool)> {
        let container = pod.container(self.component)?;
        Some((pod.host_path(container, path)?, container.mount_containing(path)?.0.is_read_only()))
    }

    fn check_output(&self, container: &Container, name: &str, path: &str) -> Option<Check> {
        match (self.host_location(&self.intended.pod, path), container.mount_containing(path)) {
            (_, Some((mount, _))) if mount.is_read_only() => Some(check(
                Verdict::Fail,
                format!("--{name}={path} is in the read-only mount at {}", mount.mount_path),
            )),
            (Some(_), _) => None,
            (None, _) if path.starts_with("/dev/") => None,
            (None, _) if !path.starts_with('/') => {
                let summary = format!(
                    "--{name}={path} is not an absolute path, so what is written there is lost with the container"
                );
                Some(
                    Check::guard(Guard::Paths, summary)
                        .next("Give an absolute path within a mount."),
                )
            }
            (None, _) => {
                let summary = format!(
                    "--{name}={path} is in no mount, so what is written there is lost \
                     with the container"
                );
                Some(Check::guard(Guard::Paths, summary).next(self.mount_advice(name, path)))
            }
        }
    }

    fn check_input(&self, container: &Container, name: &str, path: &str) -> Option<Check> {
        INPUT_FLAG_SUFFIXES.iter().find(|ending| name.ends_with(*ending))?;
        if let Some(file) = self.intended.pod.host_path(container, path) {
            // A link is followed inside the container, where the host cannot follow it.
            let summary = format!("--{name} leads to {}, which does not exist", file.display());
            return (self.will_be_directory(&file).is_none() && !self.env.fs.is_symlink(&file))
                .then(|| check(Verdict::Fail, summary));
        }
        let verdict = match (self.exists_in_container)(path) {
            _ if self.host_location(&self.intended.old_pod, path).is_some() => Verdict::Fail,
            Some(true) => return None,
            Some(false) => Verdict::Fail,
            // With no running container to inspect, the file might still be part of the image.
            None => Verdict::Warn,
        };
        let summary = format!("--{name}={path} is in no mount of {}", self.component);
        Some(check(verdict, summary).next(self.mount_advice(name, path)))
    }

    /// A mount that fails keeps the container from starting, and leaves nothing in its log.
    fn check_mount(&self, container: &Container, mount: &Mount) -> Option<Check> {
        let Intended { old_pod: was, pod, .. } = self.intended;
        let at = &mount.mount_path;
        let source =
            pod.host_path(container, at).filter(|p| !has_placeholder(&p.to_string_lossy()))?;
        let old = was.container(self.component)?.mounts.iter().find(|old| old.mount_path == *at);
        let same = old.is_some_and(|old| was.path_type(old) == pod.path_type(mount))
            && self.host_location(was, at) == self.host_location(pod, at);
        if same && self.planned_edit(&source).is_none() {
            return None;
        }
        let (name, shown) = (&mount.name, source.display());
        let fail = |summary| Some(check(Verdict::Fail, summary));
        let outer = Path::new(at).parent()?.to_str()?;
        if let Some((folder, true)) = self.host_location(pod, outer)
            && self.will_be_directory(&folder.join(Path::new(at).file_name()?)).is_none()
        {
            return fail(format!("{at} is within a read-only mount, where it cannot be created"));
        }
        match (pod.path_type(mount).unwrap_or_default(), self.will_be_directory(&source)) {
            ("Directory" | "File" | "Socket", None) => {
                fail(format!("volume {name} needs {shown}, which does not exist"))
            }
            (kind, Some(directory)) if !kind.is_empty() && kind.starts_with("Dir") != directory => {
                fail(format!("volume {name} has the type {kind}, but {shown} is not of that type"))
            }
            ("", None) => Some(
                Check::guard(
                    Guard::Paths,
                    format!("{shown} does not exist, so volume {name} would be an empty directory"),
                )
                .next("Correct the path, or give the volume `pathType: DirectoryOrCreate`."),
            ),
            _ => None,
        }
    }

    fn mount_advice(&self, name: &str, path: &str) -> String {
        let path = Path::new(path);
        let folder = path.parent().filter(|_| !name.ends_with("-dir")).unwrap_or(path);
        format!("Mount {} into {} from a hostPath volume.", folder.display(), self.component)
    }

    fn planned_edit(&self, path: &Path) -> Option<&SideEdit> {
        let real = crate::host::side::resolve(self.env.fs, path).ok()?;
        self.side.iter().find(|edit| edit.path == real)
    }

    /// `None` if nothing will be there.
    fn will_be_directory(&self, path: &Path) -> Option<bool> {
        match self.planned_edit(path) {
            Some(edit) => edit.after.as_ref().map(|entry| entry.is_directory()),
            None => {
                self.env.fs.metadata(path).ok().map(|metadata| metadata.kind == Kind::Directory)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::change::tests::change_of;
    use crate::manifest::edit;
    use crate::plan::FileEntry;

    /// The verdicts on a change. `@` is a directory that holds `ca.crt` and is mounted at `/pki`.
    fn verdicts(body: &str, side: &[(&str, bool)]) -> String {
        let (component, folder) = (Component::Apiserver, tempfile::tempdir().unwrap());
        let host = folder.path().canonicalize().unwrap();
        std::fs::write(host.join("ca.crt"), "").unwrap();
        let fill = |text: &str| text.replace('@', host.to_str().unwrap());
        let old = fill(
            "kind: Pod\nspec:\n  containers:\n  - command: [kube-apiserver, --client-ca-file=/pki/ca.crt]\n    \
             volumeMounts: [{name: pki, mountPath: /pki, readOnly: true}]\n  \
             volumes: [{name: pki, hostPath: {path: '@'}}]\n",
        );
        let edits = change_of(component, &fill(body)).edits;
        let [was, pod] = [&old, &edit(&old, &edits).unwrap()].map(|text| Pod::parse(text).unwrap());
        let changed = edits[0].settings.keys().filter_map(|s| s.flag().map(Into::into)).collect();
        let intended =
            Intended { flags: pod.flags(component), old_pod: was, pod, changed, launches: None };
        let planned = |(name, stays): &(&str, bool)| SideEdit {
            path: host.join(name),
            before: None,
            after: stays.then(|| FileEntry { content: Some(vec![]), mode: 0, uid: 0, gid: 0 }),
            secret: false,
            readers: [component].into(),
        };
        let side: Vec<_> = side.iter().map(planned).collect();
        let checks = Paths {
            env: ENV,
            component,
            intended: &intended,
            side: &side,
            exists_in_container: &|_| Some(false),
        }
        .checks();
        let line = |check: &Check| {
            format!(
                "{:?}: {}. {}\n",
                check.verdict,
                check.summary,
                check.next.as_deref().unwrap_or_default()
            )
        };
        checks.iter().map(line).collect::<String>().replace(host.to_str().unwrap(), "@")
    }

    #[test]
    fn an_input_or_an_output_that_is_not_mounted_is_refused_naming_the_mount() {
        let said =
            verdicts("flags: {set: {audit-log-path: /log/a, audit-policy-file: /etc/a/p}}", &[]);
        assert_eq!(verdicts("flags: {set: {audit-log-path: '-'}}", &[]), "");
        let lines: Vec<_> = said.lines().collect();
        assert!(lines[0].starts_with("Fail") && lines[0].contains("Mount /log into"), "{said}");
        assert!(lines[1].starts_with("Fail") && lines[1].contains("Mount /etc/a into"), "{said}");
    }

    #[test]
    fn paths_are_checked_against_the_side_files_as_planned() {
        let body = "flags: {set: {oidc-ca-file: /pki/new.crt}}";
        assert!(verdicts(body, &[]).contains("@/new.crt, which does not exist"));
        assert_eq!(verdicts(body, &[("new.crt", true)]), "");
        let sni = "flags: {set: {tls-sni-cert-key: '/pki/ca.crt,/pki/key:api.example.com'}}";
        assert_eq!(verdicts(sni, &[("key", true)]), "");
        assert!(
            verdicts("restart: true", &[("ca.crt", false)]).starts_with("Fail: --client-ca-file")
        );
    }

    #[test]
    fn a_mount_that_breaks_a_flag_or_cannot_be_made_is_refused() {
        for (body, reason) in [
            ("volumes: [{name: pki, absent: true}]", "--client-ca-file=/pki/ca.crt is in no mount"),
            ("flags: {set: {audit-log-path: /pki/log}}", "read-only mount at /pki"),
            ("flags: {set: {audit-log-path: audit.log}}", "is not an absolute path"),
            ("volumes: [{name: v, hostPath: '@/no', pathType: File}]", "needs @/no"),
            ("volumes: [{name: v, hostPath: '@/no'}]", "would be an empty directory"),
            ("volumes: [{name: v, hostPath: '@/ca.crt', pathType: Directory}]", "has the type"),
            ("volumes: [{name: v, hostPath: '@', mountPath: /pki/v}]", "cannot be created"),
        ] {
            let said = verdicts(body, &[]);
            assert!(said.starts_with("Fail") && said.contains(reason), "{body}: {said}");
        }
    }
}
