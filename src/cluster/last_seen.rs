//! What a master last saw of the records in etcd, saved in its state directory.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Error;
use crate::cause;
use crate::host::{self, files};
use crate::ports::fs::{Lock, Open};
use crate::ports::{Env, Fs};
use crate::protocol::keyring::Keyring;
use crate::protocol::restore_detection::Epoch;
use crate::protocol::seal::Key;

pub const FORMAT: u32 = 1;

/// A stored format (`docs/developers/formats.md`).
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LastSeen {
    pub format: u32,
    pub keyring: Keyring,
    pub epoch: Option<Epoch>,
    /// The newest revision of `rollouts` that was seen in that epoch.
    pub rollouts_revision: i64,
}

pub struct LastSeenFile {
    pub env: Env,
    pub state_dir: PathBuf,
}

impl LastSeenFile {
    fn folder(&self) -> PathBuf {
        self.state_dir.join("records")
    }

    fn path(&self) -> PathBuf {
        self.folder().join("memory.json")
    }

    /// A damaged file counts as missing: the master then learns everything from etcd, as a new one
    /// does.
    pub fn load(&self, fs: &dyn Fs) -> Result<Option<LastSeen>, Error> {
        let path = self.path();
        let text = match files::read_if_present(fs, &path) {
            Ok(Some(text)) => text,
            Ok(None) | Err(host::Error::Content { .. }) => return Ok(None),
            Err(error) => return Err(Error::credentials(&path)(crate::cause::root(&error))),
        };
        files::require_trusted(fs, &path).map_err(Error::credentials(&path))?;
        parse(&text).map_err(Error::credentials(&path))
    }

    pub fn sealing_key(&self, fs: &dyn Fs) -> Option<Key> {
        Some(self.load(fs).ok()??.keyring.sealing)
    }

    /// Does nothing if another process has replaced `old` meanwhile. A failure only warns, because
    /// a master with a full disk must still release the lock.
    pub fn replace(&self, fs: &dyn Fs, old: Option<&LastSeen>, new: &LastSeen) {
        let (folder, path) = (self.folder(), self.path());
        let write = || {
            files::create_directory(fs, &folder, 0o700)?;
            let lock =
                self.env.fs.open(&folder, Open::Read).map_err(host::Error::io("open", &folder))?;
            if !lock.lock(Lock::Exclusive).unwrap_or(false)
                || !self.load(fs).is_ok_and(|now| now.as_ref() == old)
            {
                return Ok(());
            }
            if old.is_none() && self.env.fs.exists(&path) {
                self.env
                    .fs
                    .rename(&path, &path.with_extension("damaged"))
                    .map_err(host::Error::io("rename", &path))?;
            }
            files::create(fs, &path, serde_json::json!(new).to_string(), 0o600)
        };
        if old != Some(new)
            && self.env.fs.is_dir(&self.state_dir)
            && let Err(error) = write()
        {
            tracing::warn!("{}", cause::chain(&error));
        }
    }
}

fn parse(text: &str) -> Result<Option<LastSeen>, String> {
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
    fn a_file_of_format_1_is_read_without_losing_fields() {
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
