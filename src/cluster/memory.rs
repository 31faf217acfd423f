//! What a master remembers of the records in etcd, in its state directory.

use std::fs::{self, File};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Error;
use super::keyring::Keyring;
use super::restore::Epoch;
use super::seal::Key;
use crate::cause;
use crate::host::{self, files};

pub const FORMAT: u32 = 1;

/// A stored format (`docs/formats.md`).
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Memory {
    pub format: u32,
    pub keyring: Keyring,
    pub epoch: Option<Epoch>,
    /// The newest revision of `rollouts` that was seen in that epoch.
    pub rollouts_revision: i64,
}

pub struct MemoryFile {
    pub state_dir: PathBuf,
}

impl MemoryFile {
    fn folder(&self) -> PathBuf {
        self.state_dir.join("records")
    }

    fn path(&self) -> PathBuf {
        self.folder().join("memory.json")
    }

    /// With a damaged file this master is like one that has just joined, and learns from etcd.
    pub fn load(&self) -> Result<Option<Memory>, Error> {
        let path = self.path();
        let Ok(text) = files::read(&path) else { return Ok(None) };
        files::require_trusted(&path).map_err(Error::credentials(&path))?;
        parse(&text).map_err(Error::credentials(&path))
    }

    pub fn sealing_key(&self) -> Option<Key> {
        Some(self.load().ok()??.keyring.sealing)
    }

    /// Does nothing if another process has replaced `old` meanwhile. A failure only warns, because
    /// a master with a full disk must still release the lock.
    pub fn replace(&self, old: Option<&Memory>, new: &Memory) {
        let (folder, path) = (self.folder(), self.path());
        let write = || {
            files::create_directory(&folder, 0o700)?;
            let lock = File::open(&folder).map_err(host::Error::io("open", &folder))?;
            if lock.try_lock().is_err() || !self.load().is_ok_and(|now| now.as_ref() == old) {
                return Ok(());
            }
            if old.is_none() && path.exists() {
                fs::rename(&path, path.with_extension("damaged"))
                    .map_err(host::Error::io("rename", &path))?;
            }
            files::create(&path, serde_json::json!(new).to_string(), 0o600)
        };
        if old != Some(new)
            && self.state_dir.is_dir()
            && let Err(error) = write()
        {
            tracing::warn!("{}", cause::chain(&error));
        }
    }
}

fn parse(text: &str) -> Result<Option<Memory>, String> {
    let value: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    match value["format"].as_u64() {
        Some(format) if format > FORMAT.into() => {
            Err(format!("it has format {format}, from a newer quorate"))
        }
        _ => Ok(serde_json::from_value(value).ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_format_1_opens_whole() {
        let text = include_str!("../../tests/fixtures/records-memory-format-1.json");
        let memory = parse(text).unwrap().unwrap();
        assert!(memory.keyring.sealing == Key::derive(b"secret"));
        assert_eq!(serde_json::json!(memory), text.parse::<serde_json::Value>().unwrap());
    }

    #[test]
    fn a_newer_file_is_refused_and_a_damaged_one_is_not_used() {
        assert!(parse(r#"{"format": 2}"#).is_err_and(|reason| reason.contains("newer")));
        assert!(matches!(parse(r#"{"format": 1, "keyr"#), Ok(None)));
    }
}
