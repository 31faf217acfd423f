//! The keys by which the masters of one cluster know each other's backups and messages, with no
//! etcd to ask.

use crate::cluster::last_seen::LastSeenFile;
use crate::cluster::state_store::read_key;
use crate::observe::master::Master;
use crate::protocol::run::event::Fault;
use crate::protocol::seal::Key;

#[derive(Clone)]
pub struct Keys {
    /// The key in the key file, and those that still seal records while it is being replaced.
    trusted: Vec<Key>,
    /// The cluster's first key, which the masters keep through every replacement.
    first: Key,
}

impl Keys {
    pub fn of(master: &Master) -> Result<Self, Fault> {
        let (env, state_dir) = (master.env, master.settings.state_dir.clone());
        let unnamed =
            || Fault::refusal("no manifest names the service-account signing key; set keyFile");
        let configured = read_key(env.fs, &master.key_path().ok_or_else(unnamed)?)?;
        let keyring = LastSeenFile { env, state_dir }.load(env.fs)?.map(|it| it.keyring);
        let others = keyring.iter().flat_map(|it| it.keys()).filter(|key| **key != configured);
        Ok(Self {
            trusted: [&configured].into_iter().chain(others).cloned().collect(),
            first: keyring.as_ref().map_or(&configured, |it| &it.hashing).clone(),
        })
    }

    /// For what must outlast a replacement of the key, such as a backup.
    pub fn with_first(&self) -> Self {
        let missing = Some(self.first.clone()).filter(|key| !self.trusted.contains(key));
        Self { trusted: self.trusted.iter().cloned().chain(missing).collect(), ..self.clone() }
    }

    pub fn first_id(&self) -> String {
        self.first.id()
    }

    pub fn ids(&self) -> Vec<String> {
        self.trusted.iter().map(Key::id).collect()
    }

    /// One for each key.
    pub fn sign(&self, purpose: &str, text: &str) -> Vec<String> {
        self.trusted.iter().map(|key| key.keyed_hash(&format!("etcd {purpose}\n{text}"))).collect()
    }

    pub fn has_signed(&self, purpose: &str, text: &str, signatures: &[String]) -> bool {
        self.sign(purpose, text).iter().any(|own| signatures.contains(own))
    }
}
