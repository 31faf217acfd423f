//! What a master keeps on its disk about etcd. Each is a stored format
//! (`docs/developers/formats.md`).

pub mod backups;
pub mod known_cluster;
pub mod recovery;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::host::{Error, files};
use crate::ports::Fs;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

fn load<T: DeserializeOwned>(fs: &dyn Fs, path: &Path) -> Result<Option<T>, Error> {
    let Some(text) = files::read_if_present(fs, path)? else { return Ok(None) };
    let value: serde_json::Value = serde_json::from_str(&text).map_err(Error::content(path))?;
    if value["format"].as_u64() > Some(FORMAT.into()) {
        return Err(Error::Unrecognised(format!("{} is from a newer quorate", path.display())));
    }
    serde_json::from_value(value).map(Some).map_err(Error::content(path))
}

fn save(fs: &dyn Fs, path: &Path, content: &impl Serialize) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |parent| files::create_directory(fs, parent, 0o700))?;
    let text = format!("{:#}\n", serde_json::json!(Stored { format: FORMAT, content }));
    files::create(fs, path, text, 0o600)
}
