//! Reading and making the secrets that a rollout distributes.

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::rand::{self, SystemRandom};

use super::signing_key;
use crate::change::{SecretOrigin, SharedSecret};
use crate::host::manifests::Manifests;
use crate::observe::encryption::files::before_and_after;
use crate::observe::master::Master;
use crate::plan::Disk;

type Content = Option<Vec<u8>>;

/// The secret's file on this master, and for an encryption key what the apiserver's file has.
pub fn read(master: &Master, secret: &SharedSecret) -> Result<(Content, Content), String> {
    let (disk, path) = (master.side_file_folders(), secret.path.display());
    let entry = disk.resolve_allowed(&secret.path).and_then(|real| disk.read_entry(&real));
    let on_disk = match entry.map_err(|reason| format!("cannot distribute {path}: {reason}"))? {
        Some(entry) => Some(entry.content.ok_or(format!("{path} is a directory"))?),
        None => None,
    };
    if on_disk.as_ref().is_some_and(|content| content.trim_ascii().is_empty()) {
        return Err(format!("{path} is empty"));
    }
    let SecretOrigin::EncryptionKey(name) = &secret.origin else { return Ok((on_disk, None)) };
    let live = Manifests::live(master.env.fs, master.profile());
    let [config, _] = before_and_after(master.env.fs, &live, None, &[]);
    let in_use = config?.secret_of(name)?.map(|secret| format!("{secret}\n").into_bytes());
    match (&on_disk, &in_use) {
        (Some(kept), Some(used)) if kept.trim_ascii() != used.trim_ascii() => Err(format!(
            "{path} is not the key that the encryption file has as {name}\n\
             Move that file away, and keep it for as long as a backup needs it."
        )),
        _ => Ok((on_disk, in_use)),
    }
}

pub fn random_key() -> Vec<u8> {
    let bytes = rand::generate(&SystemRandom::new()).expect("the kernel gives random numbers");
    let bytes: [u8; 32] = bytes.expose();
    format!("{}\n", BASE64_STANDARD.encode(bytes)).into()
}

pub async fn signing_key(master: &Master) -> Result<Vec<u8>, String> {
    let present = signing_key::present_key(master)?;
    master.env.exec.off_thread(move || present.generate_another()).await.map(String::into_bytes)
}
