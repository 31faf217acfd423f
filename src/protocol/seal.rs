//! Authenticating records in an etcd that others can write to.
//!
//! The seal covers the record's position: its etcd key, the revision that created the key, and the
//! number of writes since. etcd repeats a position only after a restore, and a restore changes the
//! salt, so a copy of an old record cannot be replayed.

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{self, SystemRandom};
use ring::{hkdf, hmac};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

const FORMAT: u32 = 1;
/// The only field of an encrypted body. Its name includes the format version.
const ENCRYPTED: &str = "encrypted1";
const MIN_SECRET_BYTES: usize = 32;
/// Starts a file that holds a key itself, in hex. It includes the format version.
const EXPORTED: &str = "quorate-sealing-key-1:";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Key([u8; 32]);

/// Why a record cannot be read.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum UnsealError {
    #[error("it is not in etcd")]
    Missing,
    #[error("it is not a quorate record")]
    Malformed,
    #[error("it has format {0}, from a newer quorate")]
    Format(u32),
    #[error("it was not written with this master's key, or is a copy of an old record")]
    Seal,
    #[error("it may be from a newer quorate: {0}")]
    Body(String),
}

#[derive(Debug, Clone, Copy)]
pub struct RecordPosition<'a> {
    pub key: &'a str,
    pub created: i64,
    pub version: i64,
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: u32,
    #[serde(borrow)]
    body: &'a RawValue,
    mac: String,
}

impl Key {
    /// Derives the key from a file that every master has and nobody else does.
    pub fn from_file_content(bytes: &[u8]) -> Result<Self, &'static str> {
        if bytes.trim_ascii().len() < MIN_SECRET_BYTES {
            return Err("a key needs at least 32 bytes");
        }
        let text = String::from_utf8_lossy(bytes);
        if text.contains("quorate-sealing-key-") {
            return Self::import(&text);
        }
        // A partly written file may be easy to guess.
        if text.contains("-----BEGIN") && !text.contains("-----END") {
            return Err("the key file is truncated");
        }
        // Copies of the same key may differ in their line endings.
        Ok(match PrivateKeyDer::from_pem_slice(bytes) {
            Ok(der) => Self::derive(der.secret_der()),
            Err(_) => Self::derive(bytes.trim_ascii()),
        })
    }

    /// The content of a key file for a host that must not have the secret that this key comes from.
    pub fn export(&self) -> String {
        format!("{EXPORTED}{}\n", hex::encode(self.0))
    }

    pub fn import(text: &str) -> Result<Self, &'static str> {
        let digits = text.trim_start_matches('\u{feff}').trim().strip_prefix(EXPORTED);
        let bytes = digits.and_then(|digits| hex::decode(digits).ok()?.try_into().ok());
        bytes.map(Self).ok_or("it is not a whole key from `quorate etcd share-key`")
    }

    pub fn derive(secret: &[u8]) -> Self {
        let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, b"quorate").extract(secret);
        let expanded = extracted.expand(&[b"etcd records"], hmac::HMAC_SHA256);
        let mut bytes = [0; 32];
        expanded.and_then(|okm| okm.fill(&mut bytes)).expect("one block is within HKDF's limit");
        Self(bytes)
    }

    /// An empty salt gives the key itself.
    pub fn salted(&self, salt: &str) -> Self {
        match salt {
            "" => self.clone(),
            _ => Self::derive(hmac::sign(&self.mac(), format!("salt\n{salt}").as_bytes()).as_ref()),
        }
    }

    /// Identifies the key without revealing it.
    pub fn id(&self) -> String {
        hex::encode(&hmac::sign(&self.mac(), b"id").as_ref()[..8])
    }

    fn mac(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }

    /// A hash of `text` that nobody without the key can reverse or check a guess against.
    pub fn keyed_hash(&self, text: &str) -> String {
        hex::encode(&hmac::sign(&self.mac(), format!("name\n{text}").as_bytes()).as_ref()[..16])
    }

    pub fn seal(&self, place: RecordPosition, record: &impl Serialize) -> Vec<u8> {
        let body = serde_json::value::to_raw_value(record).expect("records have only string keys");
        let mac = hex::encode(hmac::sign(&self.mac(), &signed_bytes(place, &body)));
        serde_json::to_vec(&Envelope { format: FORMAT, body: &body, mac }).expect("as above")
    }

    pub fn open<T: DeserializeOwned>(
        &self,
        place: RecordPosition,
        value: &[u8],
    ) -> Result<T, UnsealError> {
        let envelope: Envelope =
            serde_json::from_slice(value).map_err(|_| UnsealError::Malformed)?;
        if envelope.format != FORMAT {
            return Err(UnsealError::Format(envelope.format));
        }
        let mac = hex::decode(&envelope.mac).unwrap_or_default();
        hmac::verify(&self.mac(), &signed_bytes(place, envelope.body), &mac)
            .map_err(|_| UnsealError::Seal)?;
        serde_json::from_str(envelope.body.get()).map_err(UnsealError::body)
    }
}

impl UnsealError {
    fn body(error: impl ToString) -> Self {
        Self::Body(error.to_string())
    }
}

/// Encryption, for records that may contain a secret that was not recognised as one.
impl Key {
    pub fn encrypt(&self, record: &impl Serialize) -> Value {
        let nonce = rand::generate(&SystemRandom::new()).expect("the kernel gives random numbers");
        let nonce: [u8; NONCE_LEN] = nonce.expose();
        let (once, mut bytes) =
            (Nonce::assume_unique_for_key(nonce), json!(record).to_string().into_bytes());
        let sealed = self.cipher().seal_in_place_append_tag(once, Aad::empty(), &mut bytes);
        sealed.expect("a record is far below the cipher's limit");
        json!({ENCRYPTED: BASE64_STANDARD.encode([&nonce[..], &bytes].concat())})
    }

    /// A body from 0.2.0 is not encrypted.
    pub fn decrypt<T: DeserializeOwned>(&self, body: Value) -> Result<T, UnsealError> {
        let Some(text) = body[ENCRYPTED].as_str() else {
            return serde_json::from_value(body).map_err(UnsealError::body);
        };
        let mut bytes = BASE64_STANDARD.decode(text).map_err(UnsealError::body)?;
        let plain = bytes.split_first_chunk_mut().and_then(|(nonce, rest)| {
            let nonce = Nonce::assume_unique_for_key(*nonce);
            self.cipher().open_in_place(nonce, Aad::empty(), rest).ok()
        });
        serde_json::from_slice(plain.ok_or(UnsealError::Seal)?).map_err(UnsealError::body)
    }

    fn cipher(&self) -> LessSafeKey {
        let key = UnboundKey::new(&CHACHA20_POLY1305, hmac::sign(&self.mac(), b"cipher").as_ref());
        LessSafeKey::new(key.expect("a SHA-256 digest is as long as the cipher's key"))
    }
}

fn signed_bytes(
    RecordPosition { key, created, version }: RecordPosition,
    body: &RawValue,
) -> Vec<u8> {
    format!("record {FORMAT}\n{key}\n{created}\n{version}\n{body}").into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::cluster::state_store::read_key;

    const PLACE: RecordPosition =
        RecordPosition { key: "/quorate/state/lock", created: 7, version: 2 };

    #[test]
    fn a_record_of_format_1_opens() {
        let stored = r#"{"format":1,"body":"m1","mac":"9d59c615de2cc614e888d5afec4c5bd0480057404552edcc1904143e3a395b9c"}"#;
        assert_eq!(Key::derive(b"secret").open(PLACE, stored.as_bytes()), Ok("m1".to_owned()));
    }

    #[test]
    fn an_exported_key_is_the_same_key_and_never_a_secret_to_derive_another_from() {
        let key = Key::derive(b"the signing key");
        let read = |text: &str| Key::from_file_content(text.as_bytes()).map(|key| key.id());
        let exported = key.export();
        assert_eq!(read(&format!("\u{feff}{}\r\n", exported.trim())), Ok(key.id()));
        assert!(read(&exported[..60]).is_err() && read(&exported.replace("-1:", "-2:")).is_err());
    }

    #[test]
    fn a_truncated_key_file_is_rejected() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "-----BEGIN RSA PRIVATE KEY-----\nMIIE").unwrap();
        assert!(
            read_key(ENV.fs, file.path())
                .is_err_and(|error| error.to_string().contains("truncated"))
        );
    }

    #[test]
    fn another_key_or_an_altered_body_is_rejected() {
        let sealed = String::from_utf8(Key::derive(b"ours").seal(PLACE, &"m1")).unwrap();
        assert!(Key::derive(b"ours").open::<String>(PLACE, sealed.as_bytes()).is_ok());
        assert!(Key::derive(b"theirs").open::<String>(PLACE, sealed.as_bytes()).is_err());
        let altered = sealed.replace("m1", "m2");
        assert!(Key::derive(b"ours").open::<String>(PLACE, altered.as_bytes()).is_err());
    }

    #[test]
    fn an_encrypted_body_opens_only_with_the_masters_key() {
        let (ours, record) = (Key::derive(b"ours"), json!({"content": "hunter2,admin,1"}));
        let body = ours.encrypt(&record);
        let stored = BASE64_STANDARD.decode(body[ENCRYPTED].as_str().unwrap()).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains("hunter2"));
        assert!(Key::derive(b"theirs").decrypt::<Value>(body.clone()).is_err());
        assert_eq!(ours.decrypt(body), Ok(record.clone()));
        assert_eq!(ours.decrypt(record.clone()), Ok(record));
    }

    #[test]
    fn a_record_cannot_be_replayed_or_moved() {
        let key = Key::derive(b"ours");
        let sealed = key.seal(PLACE, &"m1");
        let written_again = RecordPosition { version: 3, ..PLACE };
        let deleted_and_recreated = RecordPosition { created: 9, ..PLACE };
        for place in
            [written_again, deleted_and_recreated, RecordPosition { key: "/other", ..PLACE }]
        {
            assert!(key.open::<String>(place, &sealed).is_err());
        }
    }
}
