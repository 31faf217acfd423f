//! The files that this host's kubelet takes its settings from.

use std::path::PathBuf;

use serde::de::DeserializeOwned;

use super::{files, process};
use crate::ports::{Env, Processes};
use crate::yaml;

pub fn root_directory(processes: &dyn Processes) -> PathBuf {
    process::kubelet_flag(processes, "root-dir").unwrap_or("/var/lib/kubelet".into()).into()
}

/// The main file and the drop-ins. Each overrides those before it, and a flag overrides them all.
pub fn read<T: DeserializeOwned + Default>(env: Env) -> (T, Vec<T>) {
    let read = |path: &PathBuf| yaml::read(&files::read(env.fs, path).ok()?).ok();
    let main = process::kubelet_flag(env.processes, "config").and_then(|path| read(&path.into()));
    let folder = process::kubelet_flag(env.processes, "config-dir").map(PathBuf::from);
    let drop_ins = folder.iter().flat_map(|folder| files::list(env.fs, folder)).flatten();
    let drop_ins = drop_ins.filter(|path| path.extension().is_some_and(|end| end == "conf"));
    (main.unwrap_or_default(), drop_ins.filter_map(|path| read(&path)).collect())
}
