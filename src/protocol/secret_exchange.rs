//! How the masters of a rollout come to have the same secret files.
//!
//! Each master publishes one offer, and rewrites it as it learns more. A master that lacks a file
//! names an age key that exists only in its agent's memory. The first master that has the file
//! encrypts it to that key. So etcd's history is of no use once the exchange has ended, even to
//! someone who has every file of every master.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use age::pq::{Identity, Recipient};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

/// The payload `secrets-1/NODE` holds that master's offer. The name includes the format's version.
pub const OFFERS: &str = "secrets-1/";
/// For all files together, since one etcd request carries a copy for each master.
pub const MAX_SECRET_BYTES: usize = 64 << 10;

pub type Files = BTreeMap<PathBuf, Vec<u8>>;

/// A stored format (`docs/developers/formats.md`).
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// An offer from before the rollout was resumed does not count.
    pub round: u32,
    /// The keyed hash of each file that the master has.
    pub has: BTreeMap<PathBuf, String>,
    /// Its age public key, while it lacks a file.
    pub recipient: Option<String>,
    /// By age public key and then by path, the encrypted files in base64.
    pub sent: BTreeMap<String, BTreeMap<PathBuf, String>>,
}

/// The offers of all masters, in the rollout's order.
pub struct Exchange<'a>(pub Vec<(&'a str, &'a Offer)>);

impl Exchange<'_> {
    /// The master that sends the file to those that lack it.
    pub fn sender(&self, path: &Path) -> Option<&str> {
        self.0.iter().find(|(_, offer)| offer.has.contains_key(path)).map(|(node, _)| *node)
    }

    pub fn all_have(&self, path: &Path) -> bool {
        self.0.iter().all(|(_, offer)| offer.has.contains_key(path))
    }

    /// Two masters with different versions of a file. Neither is ever overwritten.
    pub fn conflict(&self, path: &Path) -> Option<[&str; 2]> {
        let mut holders = self.0.iter().filter_map(|(node, it)| Some((*node, it.has.get(path)?)));
        let (first, hash) = holders.next()?;
        holders.find(|(_, other)| *other != hash).map(|(second, _)| [first, second])
    }

    /// What `node` has to send. What it has encrypted before is reused, so that its offer settles.
    pub fn to_send(
        &self,
        (node, own): (&str, &Offer),
        files: &Files,
    ) -> Result<BTreeMap<String, BTreeMap<PathBuf, String>>, String> {
        let mut sent = BTreeMap::<String, BTreeMap<_, _>>::new();
        for (path, content) in files.iter().filter(|(path, _)| self.sender(path) == Some(node)) {
            let lacking = self.0.iter().filter(|(_, offer)| !offer.has.contains_key(path));
            for recipient in lacking.filter_map(|(_, offer)| offer.recipient.as_ref()) {
                let earlier = own.sent.get(recipient).and_then(|it| it.get(path)).cloned();
                let encrypted = earlier.map_or_else(|| encrypt(recipient, content), Ok)?;
                sent.entry(recipient.clone()).or_default().insert(path.clone(), encrypted);
            }
        }
        Ok(sent)
    }

    pub fn receive(&self, identity: &Identity, path: &Path) -> Option<Vec<u8>> {
        let recipient = identity.to_public().to_string();
        let encrypted = self.0.iter().find_map(|(_, it)| it.sent.get(&recipient)?.get(path))?;
        age::decrypt(identity, &BASE64_STANDARD.decode(encrypted).ok()?).ok()
    }
}

fn encrypt(recipient: &str, content: &[u8]) -> Result<String, String> {
    let recipient = recipient.parse::<Recipient>().map_err(|error| error.to_string())?;
    let encrypted = age::encrypt(&recipient, content).map_err(|error| error.to_string())?;
    Ok(BASE64_STANDARD.encode(encrypted))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: &str = "/etc/kubernetes/key";

    fn having(hash: &str) -> Offer {
        Offer { has: [(PATH.into(), hash.into())].into(), ..Offer::default() }
    }

    #[test]
    fn only_the_key_of_the_master_that_asked_opens_a_file() {
        let (identity, path) = (Identity::generate(), Path::new(PATH));
        let asks = Offer { recipient: Some(identity.to_public().to_string()), ..Offer::default() };
        let (holder, files) = (having("a"), Files::from([(PATH.into(), b"hunter2".into())]));
        let before = Exchange(vec![("m1", &asks), ("m2", &holder), ("m3", &holder)]);
        assert!(before.to_send(("m3", &holder), &files).unwrap().is_empty());
        let sends = Offer { sent: before.to_send(("m2", &holder), &files).unwrap(), ..having("a") };
        assert_eq!(before.to_send(("m2", &sends), &files).unwrap(), sends.sent);

        let stored = sends.sent.values().flat_map(BTreeMap::values).next().unwrap();
        let stored = String::from_utf8_lossy(&BASE64_STANDARD.decode(stored).unwrap()).into_owned();
        assert!(stored.starts_with("age-encryption.org/") && !stored.contains("hunter2"));
        let after = Exchange(vec![("m1", &asks), ("m2", &sends)]);
        assert_eq!(after.receive(&identity, path), Some(b"hunter2".into()));
        assert_eq!(after.receive(&Identity::generate(), path), None);
    }

    #[test]
    fn masters_that_have_different_files_are_named() {
        let (one, other, none) = (having("a"), having("b"), Offer::default());
        let conflict = |last| {
            let exchange = Exchange(vec![("m1", &none), ("m2", &one), ("m3", last)]);
            exchange.conflict(PATH.as_ref()).map(crate::list)
        };
        assert_eq!([conflict(&one), conflict(&other)], [None, Some("m2, m3".into())]);
    }
}
