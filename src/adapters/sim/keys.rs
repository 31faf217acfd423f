//! The keys that an apiserver has loaded, the Secrets that it stores with them, and its tokens.

use std::collections::BTreeSet;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, SubjectPublicKeyInfoDer};
use serde_json::{Value, json};

use super::World;
use crate::change::Component::Apiserver;
use crate::change::Flags;
use crate::cluster::certificates::{load_private_key, to_pem};
use crate::plan::encryption::{Config, FLAG, Key, RELOAD_FLAG};

pub const SECRETS: &str = "/registry/secrets/default/";
const RELOAD_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct LoadedKeys {
    encryption: Config,
    /// Of the encryption file's text.
    hash: Option<String>,
    next_look: Option<Duration>,
    /// The ids of the service-account keys.
    pub signs_with: Option<String>,
    pub trusts: BTreeSet<String>,
}

/// The private and the public half, in PEM.
pub(super) fn new_signing_key() -> [String; 2] {
    let random = ring::rand::SystemRandom::new();
    let der = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &random).unwrap();
    let private = to_pem("PRIVATE KEY", der.as_ref());
    let public = to_pem("PUBLIC KEY", &public_half(&private).unwrap());
    [private, public]
}

fn public_half(pem: &str) -> Option<Vec<u8>> {
    let key = load_private_key(&PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok()?)?;
    key.public_key().map(|it| it.to_vec())
}

fn key_id(public: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, public.as_ref()))
}

impl LoadedKeys {
    /// It stands for a value that only this key, with this secret, can decrypt.
    fn ciphertext(key: &Key) -> String {
        let key = json!(key);
        let [prefix, secret] = ["prefix", "secret"].map(|it| key[it].as_str().unwrap());
        if prefix.is_empty() {
            "k8s\0".into()
        } else {
            format!("{prefix}{}", crate::sha256(secret.as_bytes()))
        }
    }

    fn reads(&self, value: &[u8]) -> bool {
        let readers = self.encryption.readers(&"secrets".into());
        readers.iter().any(|key| Self::ciphertext(key).as_bytes() == value)
    }

    pub(super) fn metrics(&self) -> String {
        const NAME: &str = "apiserver_encryption_config_controller_last_config_info";
        let line = |hash| format!("{NAME}{{apiserver_id_hash=\"a\",hash=\"sha256:{hash}\"}} 1\n");
        self.hash.iter().map(line).collect()
    }

    pub(super) fn token(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(json!({"kid": self.signs_with}).to_string()) + ".a.b"
    }

    pub(super) fn key_set(&self) -> Value {
        json!({"keys": Vec::from_iter(self.trusts.iter().map(|id| json!({"kid": id})))})
    }
}

impl World {
    pub(super) fn tick_keys(&mut self, master: usize) {
        let (now, machine) = (self.now(), &mut self.masters[master]);
        let Some(process) = machine.processes.get_mut(&Apiserver) else { return };
        let keys = &mut process.keys;
        if !self.setup.has_keys || keys.next_look.is_some_and(|at| at > now) {
            return;
        }
        let flags = Flags::parse(&process.argv[1..]);
        let read = |flag| flags.last(flag).and_then(|path| machine.disk.read(path));
        if keys.next_look.is_none() {
            keys.signs_with = read("service-account-signing-key-file")
                .and_then(|it| public_half(&it))
                .map(key_id);
            let trusted = read("service-account-key-file").unwrap_or_default();
            keys.trusts = SubjectPublicKeyInfoDer::pem_slice_iter(trusted.as_bytes())
                .flatten()
                .map(key_id)
                .collect();
        }
        if let Some(text) = read(FLAG) {
            keys.encryption = Config::parse(text.as_bytes()).expect("the encryption file is whole");
            keys.hash = Some(crate::sha256(text.as_bytes()));
        }
        let reloads = flags.last(RELOAD_FLAG).is_some();
        keys.next_look = Some(if reloads { now + RELOAD_INTERVAL } else { Duration::MAX });
    }

    pub fn keys_of(&self, master: usize) -> &LoadedKeys {
        &self.masters[master].processes[&Apiserver].keys
    }

    /// Creates or rewrites a Secret through this master's apiserver.
    pub fn write_secret(&mut self, master: usize, name: &str) {
        let value =
            LoadedKeys::ciphertext(self.keys_of(master).encryption.writer(&"secrets".into()));
        self.put_key(&format!("{SECRETS}{name}"), Some(value.as_bytes()));
    }

    pub fn stored_secrets(&self) -> impl Iterator<Item = &[u8]> {
        let all = self.etcd().keys.range(SECRETS.as_bytes().to_vec()..);
        all.take_while(|(key, _)| key.starts_with(SECRETS.as_bytes())).map(|(_, it)| &*it.value)
    }

    /// Every working apiserver reads every Secret, and accepts the tokens of every other.
    pub(super) fn check_keys(&mut self) {
        if !self.setup.has_keys || !self.safety.violations.is_empty() {
            return;
        }
        let working = Vec::from_iter(self.all().filter(|it| self.works(*it, Apiserver)));
        let values = BTreeSet::from_iter(self.stored_secrets());
        let broken = working.iter().find_map(|&master| {
            let keys = self.keys_of(master);
            let mut signers = working.iter().flat_map(|it| &self.keys_of(*it).signs_with);
            if !values.iter().all(|value| keys.reads(value)) {
                Some((master, "its apiserver cannot decrypt a Secret"))
            } else {
                signers
                    .any(|it| !keys.trusts.contains(it))
                    .then_some((master, "its apiserver rejects new tokens"))
            }
        });
        broken.into_iter().for_each(|(master, rule)| self.violate(master, rule.into()));
    }
}
