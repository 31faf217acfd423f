//! Signing a certificate again with its own CA, for the same key and subject.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use ring::rand::{self, SystemRandom};
use rustls::SignatureScheme;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SigningKey;
use x509_cert::der::asn1::{BitString, UtcTime};
use x509_cert::der::oid::db::rfc5912;
use x509_cert::der::{self, DateTime, Decode, Encode};
use x509_cert::serial_number::SerialNumber;
use x509_cert::time::Time;
use x509_cert::{Certificate, TbsCertificate};
use x509_parser::parse_x509_certificate;

use crate::change::Component::{Apiserver, ControllerManager};
use crate::cluster::certificates::{load_private_key, to_pem};
use crate::host::files;
use crate::host::manifests::Manifests;
use crate::ports::Env;

const END: &str = "-----END CERTIFICATE-----";
const UNSUPPORTED: &str = "cannot reissue it: its signature algorithm is not supported";

/// The key of the CA that signed a certificate.
pub struct Issuer {
    key: Arc<dyn SigningKey>,
}

/// The files that may hold the CA of the certificate in `path`, or that CA's key.
fn candidates(env: Env, live: &Manifests, path: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let named = [
        live.host_file(Apiserver, "client-ca-file"),
        live.host_file(ControllerManager, "cluster-signing-key-file"),
    ];
    let folders = named.iter().flatten().map(PathBuf::as_path).chain([path]);
    let folders = BTreeSet::from_iter(folders.filter_map(Path::parent));
    let paths = folders.into_iter().flat_map(|it| files::list(env.fs, it)).flatten();
    let read = |path: PathBuf| Some((path.clone(), files::read(env.fs, &path).ok()?.into_bytes()));
    paths.filter(|path| env.fs.is_file(path)).filter_map(read).collect()
}

/// The file and the DER of the CA that signed the first certificate in `pem`.
pub fn find_ca(
    env: Env,
    live: &Manifests,
    path: &Path,
    pem: &[u8],
) -> Result<(PathBuf, Vec<u8>), String> {
    let leaf = CertificateDer::from_pem_slice(pem).ok();
    let leaf = leaf.as_ref().and_then(|der| parse_x509_certificate(der).ok());
    let (_, leaf) = leaf.ok_or(format!("{} has no certificate", path.display()))?;
    let signed = |der: &CertificateDer| {
        let (_, ca) = parse_x509_certificate(der).ok()?;
        let is_it = ca.is_ca() && leaf.verify_signature(Some(ca.public_key())).is_ok();
        is_it.then(|| ca.validity().not_after.timestamp())
    };
    let all = candidates(env, live, path).into_iter().flat_map(|(file, content)| {
        let certificates = CertificateDer::pem_slice_iter(&content).flatten();
        Vec::from_iter(
            certificates.filter_map(|der| Some((signed(&der)?, file.clone(), der.to_vec()))),
        )
    });
    match all.max() {
        None => Err(format!("the CA that signed {} is not on this master", path.display())),
        Some((expires, file, _)) if expires <= env.now().as_second() => Err(format!(
            "the CA in {} has expired, and quorate does not replace a CA",
            file.display()
        )),
        Some((_, file, der)) => Ok((file, der)),
    }
}

impl Issuer {
    /// The issuer of the first certificate in `pem`, which comes from the file `path`.
    pub fn of(env: Env, live: &Manifests, path: &Path, pem: &[u8]) -> Result<Self, String> {
        let (file, der) = find_ca(env, live, path, pem)?;
        let public =
            parse_x509_certificate(&der).ok().map(|(_, ca)| ca.tbs_certificate.subject_pki.raw);
        let key = candidates(env, live, path).into_iter().find_map(|(_, content)| {
            let key = load_private_key(&PrivateKeyDer::from_pem_slice(&content).ok()?)?;
            (Some(&*key.public_key()?) == public).then(|| key.clone())
        });
        let key = key.ok_or(format!(
            "the key of the CA in {} is not on this master, so nothing here can sign {}\n\
             Put the key beside the CA's certificate, or have your CA issue the certificate.",
            file.display(),
            path.display()
        ))?;
        Ok(Self { key })
    }

    /// `pem` with its first certificate edited and signed again. The rest, such as a chain or a key,
    /// stays as it is.
    pub fn reissue(
        &self,
        pem: &str,
        edit: impl FnOnce(&mut TbsCertificate) -> der::Result<()>,
    ) -> Result<String, String> {
        let failed = |error: der::Error| format!("cannot reissue it: {error}");
        let (before, rest) = pem.split_once("-----BEGIN CERTIFICATE-----").unwrap_or_default();
        let after = rest.split_once(END).unwrap_or_default().1.trim_start();
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).map_err(|it| it.to_string())?;
        let mut certificate = Certificate::from_der(&der).map_err(failed)?;
        let scheme = match certificate.signature_algorithm.oid {
            rfc5912::SHA_256_WITH_RSA_ENCRYPTION => SignatureScheme::RSA_PKCS1_SHA256,
            rfc5912::SHA_384_WITH_RSA_ENCRYPTION => SignatureScheme::RSA_PKCS1_SHA384,
            rfc5912::SHA_512_WITH_RSA_ENCRYPTION => SignatureScheme::RSA_PKCS1_SHA512,
            rfc5912::ECDSA_WITH_SHA_256 => SignatureScheme::ECDSA_NISTP256_SHA256,
            rfc5912::ECDSA_WITH_SHA_384 => SignatureScheme::ECDSA_NISTP384_SHA384,
            _ => return Err(UNSUPPORTED.into()),
        };
        let signer = self.key.choose_scheme(&[scheme]);
        let signer = signer.ok_or(UNSUPPORTED)?;

        let serial = rand::generate(&SystemRandom::new()).expect("the kernel gives random numbers");
        let content = &mut certificate.tbs_certificate;
        content.serial_number = SerialNumber::new(&serial.expose() as &[u8; 16]).map_err(failed)?;
        edit(content).map_err(failed)?;
        let signature = signer.sign(&content.to_der().map_err(failed)?);
        let signature = signature.map_err(|error| format!("cannot sign it: {error}"))?;
        certificate.signature = BitString::from_bytes(&signature).map_err(failed)?;
        let new = to_pem("CERTIFICATE", &certificate.to_der().map_err(failed)?);
        Ok(format!("{before}{new}{after}"))
    }
}

/// An edit that gives a certificate this validity.
pub fn valid(
    from: Timestamp,
    until: Timestamp,
) -> impl FnOnce(&mut TbsCertificate) -> der::Result<()> {
    move |certificate| {
        let time = |at: Timestamp| {
            let at = DateTime::from_unix_duration(at.as_duration().unsigned_abs())?;
            // RFC 5280 wants the short form for as long as it can hold the year.
            let short = UtcTime::from_date_time(at).map(Into::into);
            Ok::<_, der::Error>(short.unwrap_or(Time::GeneralTime(at.into())))
        };
        (certificate.validity.not_before, certificate.validity.not_after) =
            (time(from)?, time(until)?);
        Ok(())
    }
}
