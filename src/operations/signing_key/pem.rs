//! The keys in a service-account key file, which may hold private keys, public keys and
//! certificates.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::SystemRandom;
use ring::signature::{self, EcdsaKeyPair};
use rsa::pkcs1::EncodeRsaPrivateKey;
use rustls::pki_types::PrivateKeyDer;
use x509_parser::pem::Pem;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use x509_parser::public_key::PublicKey;

use crate::cluster::certificates::{load_private_key, to_pem};

#[derive(Clone, PartialEq)]
pub struct SigningKey {
    /// In DER, as a SubjectPublicKeyInfo.
    public: Vec<u8>,
    /// In PEM.
    private: Option<String>,
}

impl SigningKey {
    /// The error never quotes the file.
    pub fn all_in(file: &[u8]) -> Result<Vec<Self>, String> {
        let mut keys = Vec::new();
        for block in Pem::iter_from_buffer(file) {
            let block = block.map_err(|_| "it is not valid PEM")?;
            // The parser keeps only the first word of a label such as `EC PARAMETERS`.
            let is_curve_name = block.contents.first() == Some(&0x06);
            if !is_curve_name {
                keys.push(Self::read(&block.contents).ok_or("it has a key of an unknown kind")?);
            }
        }
        Ok(keys)
    }

    fn read(der: &[u8]) -> Option<Self> {
        if let Ok((_, certificate)) = x509_parser::parse_x509_certificate(der) {
            return Some(Self { public: certificate.public_key().raw.into(), private: None });
        } else if SubjectPublicKeyInfo::from_der(der).is_ok() {
            return Some(Self { public: der.into(), private: None });
        }
        let key = PrivateKeyDer::try_from(der).ok()?;
        let label = match key {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        let public = load_private_key(&key)?.public_key()?.to_vec();
        Some(Self { public, private: Some(to_pem(label, der)) })
    }

    /// The key that a component would sign with.
    pub fn first_private_in(file: &[u8]) -> Result<Self, String> {
        let found = Self::all_in(file)?.into_iter().find(|key| key.private.is_some());
        found.ok_or("it has no private key".into())
    }

    /// The `kid` of the tokens that it signs.
    pub fn id(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(ring::digest::digest(&ring::digest::SHA256, &self.public))
    }

    pub fn public_pem(&self) -> String {
        to_pem("PUBLIC KEY", &self.public)
    }

    pub fn private_pem(&self) -> &str {
        self.private.as_deref().unwrap_or_default()
    }

    /// A private key in PEM, of the same algorithm and size, since verifiers outside the cluster may
    /// take no other.
    pub fn generate_another(&self) -> Result<String, String> {
        let parsed = SubjectPublicKeyInfo::from_der(&self.public).map(|(_, info)| info);
        let curve = match parsed.as_ref().ok().and_then(|info| info.parsed().ok()) {
            Some(PublicKey::RSA(key)) => return generate_rsa(key.key_size()),
            Some(PublicKey::EC(point)) if point.key_size() == 256 => {
                &signature::ECDSA_P256_SHA256_ASN1_SIGNING
            }
            Some(PublicKey::EC(point)) if point.key_size() == 384 => {
                &signature::ECDSA_P384_SHA384_ASN1_SIGNING
            }
            _ => return Err("the signing key is neither RSA, P-256 nor P-384".into()),
        };
        let key = EcdsaKeyPair::generate_pkcs8(curve, &SystemRandom::new());
        Ok(to_pem("PRIVATE KEY", key.map_err(|error| error.to_string())?.as_ref()))
    }
}

fn generate_rsa(bits: usize) -> Result<String, String> {
    let key = rsa::PrivateKey::new(&mut getrandom::SysRng, bits).map_err(|it| it.to_string())?;
    Ok(to_pem("RSA PRIVATE KEY", key.to_pkcs1_der().map_err(|it| it.to_string())?.as_bytes()))
}

/// The id of the key that signed a token. Tokens from before Kubernetes 1.16 have none.
pub fn key_id_of(token: &str) -> Option<String> {
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.trim().split('.').next()?).ok()?;
    serde_json::from_slice::<serde_json::Value>(&header).ok()?["kid"].as_str().map(Into::into)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn new_key() -> SigningKey {
        let curve = &signature::ECDSA_P256_SHA256_ASN1_SIGNING;
        let der = EcdsaKeyPair::generate_pkcs8(curve, &SystemRandom::new()).unwrap();
        SigningKey::read(der.as_ref()).unwrap()
    }

    #[test]
    fn a_file_gives_the_same_keys_however_it_was_saved() {
        let (one, other) = (new_key(), new_key());
        let curve = to_pem("EC PARAMETERS", b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07");
        let clean = format!("{}{curve}{}", other.public_pem(), one.private_pem());
        let saved = format!("a comment\n\n{}", clean.trim_end()).replace('\n', "\r\n");
        for file in [clean, saved] {
            let ids = SigningKey::all_in(file.as_bytes()).unwrap().into_iter().map(|it| it.id());
            assert_eq!(Vec::from_iter(ids), [other.id(), one.id()]);
            assert!(SigningKey::first_private_in(file.as_bytes()).unwrap() == one);
        }
        assert!(SigningKey::all_in(&one.private_pem().as_bytes()[..90]).is_err());
        assert!(SigningKey::all_in(to_pem("PRIVATE KEY", b"\x30\x00").as_bytes()).is_err());
    }

    #[test]
    fn a_new_key_has_the_algorithm_and_size_of_the_old() {
        let rsa = SigningKey::first_private_in(generate_rsa(2048).unwrap().as_bytes()).unwrap();
        for old in [new_key(), rsa] {
            let new = SigningKey::first_private_in(old.generate_another().unwrap().as_bytes());
            let new = new.unwrap();
            assert!(new.public.len() == old.public.len() && new.id() != old.id());
        }
    }
}
