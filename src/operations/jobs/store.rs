//! A job's directory on this master: its state, its logs, and the lock that allows one attempt at a
//! time.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::state::JobState;
use crate::host::{Error, files};
use crate::journal::store::LocalLock;
use crate::observe::master::Master;
use crate::ports::Env;
use crate::ports::fs::{Lock, Open};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    #[serde(rename = "diary")]
    job_state: T,
}

#[derive(Clone)]
pub struct JobStore {
    pub env: Env,
    pub name: String,
    pub directory: PathBuf,
}

impl JobStore {
    pub fn new(master: &Master, name: &str) -> Self {
        Self {
            env: master.env,
            name: name.into(),
            directory: master.settings.state_dir.join("jobs").join(name),
        }
    }

    /// Includes the jobs whose file has been removed.
    pub fn all(master: &Master) -> Vec<Self> {
        let folders =
            files::list(master.env.fs, &master.settings.state_dir.join("jobs")).unwrap_or_default();
        folders
            .iter()
            .filter_map(|folder| Some(Self::new(master, folder.file_name()?.to_str()?)))
            .collect()
    }

    /// `None` while another task or process is running an attempt.
    pub fn try_local_lock(&self) -> Result<Option<LocalLock>, Error> {
        LocalLock::try_take(self.env.fs, &self.directory)
    }

    pub fn read(&self) -> Result<JobState, Error> {
        let path = self.directory.join("diary.json");
        let Some(text) = files::read_if_present(self.env.fs, &path)? else {
            return Ok(JobState::default());
        };
        let stored: Stored<serde_json::Value> =
            serde_json::from_str(&text).map_err(Error::content(&path))?;
        if stored.format > FORMAT {
            return Err(Error::Unrecognised(format!("{} is from a newer quorate", path.display())));
        }
        serde_json::from_value(stored.job_state).map_err(Error::content(&path))
    }

    /// Returns once the change would survive a power cut.
    pub fn update<T>(&self, change: impl FnOnce(&mut JobState) -> T) -> Result<T, Error> {
        files::create_directory(self.env.fs, &self.directory, 0o700)?;
        // The agent and a command may both write. The job's local lock is held for a whole attempt,
        // so writes use a separate lock.
        let all = self.directory.parent().unwrap_or(&self.directory);
        let lock = self.env.fs.open(all, Open::Read).map_err(Error::io("open", all))?;
        lock.lock(Lock::Wait).map_err(Error::io("lock", all))?;
        let mut job_state = self.read()?;
        let (before, answer) = (job_state.clone(), change(&mut job_state));
        if job_state != before {
            let text = format!("{}\n", serde_json::json!(Stored { format: FORMAT, job_state }));
            files::create(self.env.fs, &self.directory.join("diary.json"), text, 0o600)?;
        }
        Ok(answer)
    }
}
