//! Recurring work. A job's disruptive part is an ordinary run, with its lock and its gates.

pub mod attempt;
pub mod builtin;
pub mod file;
mod pods;
pub mod publish;
pub mod rules;
pub mod schedule;
pub mod state;
pub mod status;
pub mod store;
#[cfg(test)]
pub mod tests;

use std::path::{Path, PathBuf};

use crate::cause;
use crate::host::detect;
use crate::ports::Env;

pub use file::Job;

#[derive(Default)]
pub struct LoadedJobs {
    pub jobs: Vec<Job>,
    /// Each invalid job file, with a reason that names the file.
    pub invalid: Vec<(PathBuf, String)>,
}

pub fn directory(config_dir: &Path) -> PathBuf {
    config_dir.join("jobs.d")
}

/// An invalid file does not prevent the others from loading.
pub fn load(env: Env, config_dir: &Path) -> LoadedJobs {
    let (mut loaded, folder) = (LoadedJobs::default(), directory(config_dir));
    let paths = detect::yaml_files(env.fs, &folder).unwrap_or_else(|error| {
        loaded.invalid.push((folder, cause::chain(&error)));
        Vec::new()
    });
    for path in paths {
        match detect::read_trusted(env.fs, &path, |text| Job::read(text, env.now())) {
            Ok(job) if loaded.jobs.iter().any(|earlier| earlier.name == job.name) => {
                let reason =
                    format!("{}: an earlier file has a job called {}", path.display(), job.name);
                loaded.invalid.push((path, reason));
            }
            Ok(job) => loaded.jobs.push(job),
            Err(error) => loaded.invalid.push((path, cause::chain(&error))),
        }
    }
    loaded
}
