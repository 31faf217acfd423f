//! Client TLS.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::ports::SetupError;

/// PEM text, with the file to blame if it is bad.
#[derive(Clone)]
pub struct Pem<'a> {
    pub bytes: Vec<u8>,
    pub origin: &'a Path,
}

impl<'a> Pem<'a> {
    pub fn read(origin: &'a Path) -> Result<Self, SetupError> {
        Ok(Self { bytes: std::fs::read(origin).map_err(SetupError::credentials(origin))?, origin })
    }

    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, SetupError> {
        let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.bytes).collect();
        let certificates = parsed.map_err(SetupError::credentials(self.origin))?;
        if certificates.is_empty() {
            return Err(SetupError::credentials(self.origin)("it holds no certificate"));
        }
        Ok(certificates)
    }
}

#[derive(Clone)]
pub enum Trust {
    /// The server must chain to these, under the name that was dialled or under `alias`.
    Roots { roots: Vec<CertificateDer<'static>>, alias: Option<String> },
    /// For servers that sign their own certificate in memory, so that no host has the CA.
    Anyone,
    /// As `Anyone`, and notes the server's certificate.
    Witness(Arc<OnceLock<CertificateDer<'static>>>),
}

pub fn client(trust: Trust, identity: Option<(Pem, Pem)>) -> Result<ClientConfig, SetupError> {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum exchange, but builds with a C compiler alone"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let setup =
        |error: &dyn std::fmt::Display| SetupError::Other(format!("cannot set up TLS: {error}"));
    let mut verifier =
        Verifier { chain: None, alias: None, seen: None, provider: provider.clone() };
    if let Trust::Witness(seen) = &trust {
        verifier.seen = Some(seen.clone());
    }
    if let Trust::Roots { roots, alias } = trust {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots);
        let chain = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone());
        verifier.chain = Some(chain.build().map_err(|error| setup(&error))?);
        verifier.alias = alias.and_then(|name| name.try_into().ok());
    }
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| setup(&error))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let Some((certificate, key)) = identity else { return Ok(builder.with_no_client_auth()) };

    let der =
        PrivateKeyDer::from_pem_slice(&key.bytes).map_err(SetupError::credentials(key.origin))?;
    let signer =
        provider.key_provider.load_private_key(der).map_err(SetupError::credentials(key.origin))?;
    // rustls's usual way parses the certificate and refuses X.509 v1, which Go servers accept.
    let identity = SingleCertAndKey::from(CertifiedKey::new(certificate.certificates()?, signer));
    Ok(builder.with_client_cert_resolver(Arc::new(identity)))
}

#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    alias: Option<ServerName<'static>>,
    seen: Option<Arc<OnceLock<CertificateDer<'static>>>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        dialled: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(seen) = &self.seen {
            seen.get_or_init(|| leaf.clone().into_owned());
        }
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        let verify = |name| chain.verify_server_cert(leaf, intermediates, name, ocsp, now);
        verify(dialled).or_else(|error| self.alias.as_ref().map_or(Err(error), verify))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls12_signature(message, leaf, signed, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature(message, leaf, signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
