//! Checks which clients the apiserver and etcd authenticate.

use std::collections::BTreeMap;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::Transition;
use super::config::{Config, ETCD_FLAGS};
use crate::change::Guard;
use crate::checks::Check;
use crate::cluster::api::items;
use crate::list;

const CLIENT_CA: &str = "client-ca-file";
const PROXY_CA: &str = "requestheader-client-ca-file";

pub fn check_widened_access(&Transition { before, after, reverts, .. }: &Transition) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut refuse = |summary: &str, next: &str| {
        checks.push(Check::guard(Guard::Authentication, summary).next(next));
    };
    if serves_anonymous(after) && !serves_anonymous(before) && !reverts {
        refuse(
            "the apiserver would serve clients that give no credentials",
            "Keep anonymous-auth=false.",
        );
    }
    let checks_deleted = |config: &Config| config.is_on("service-account-lookup", true);
    if checks_deleted(before) && !checks_deleted(after) && !reverts {
        refuse(
            "service-account tokens that have been deleted would be accepted again",
            "Keep service-account-lookup on.",
        );
    }
    let named = |config: &Config| !config.list("requestheader-allowed-names").is_empty();
    let any_proxy = |config: &Config| config.value(PROXY_CA).is_some() && !named(config);
    let any_client = |config: &Config| {
        let clients = trusted_cas(config, CLIENT_CA);
        any_proxy(config)
            && trusted_cas(config, PROXY_CA).keys().any(|key| clients.contains_key(key))
    };
    if any_proxy(after) && named(before) || any_client(after) && !any_client(before) {
        refuse(
            "any certificate signed by the front proxy's CA could impersonate any user",
            "Name the proxy's own certificate in requestheader-allowed-names.",
        );
    }
    checks
}

/// Anonymous access to named paths alone, such as the health endpoints, does not count.
fn serves_anonymous(config: &Config) -> bool {
    let document = config.document("authentication-config").unwrap_or_default();
    match document.get("anonymous") {
        Some(rules) => rules["enabled"] == true && items(&rules["conditions"]).next().is_none(),
        None => config.is_on("anonymous-auth", true),
    }
}

/// Refuses to drop a client CA. The apiserver reloads both CA files as soon as they are written, so
/// the harm would come before any restart.
pub fn check_removed_cas(&Transition { before, after, .. }: &Transition) -> Vec<Check> {
    let dropped = [CLIENT_CA, PROXY_CA].into_iter().filter_map(|flag| {
        let (mut gone, kept) = (trusted_cas(before, flag), trusted_cas(after, flag));
        gone.retain(|key, _| !kept.contains_key(key));
        (!gone.is_empty()).then(|| {
            let signers = list(gone.values());
            let summary = format!("--{flag} would reject every certificate signed by {signers}");
            Check::guard(Guard::ClientCertificates, summary)
                .next("Put the new CA and the old one in the same file.")
        })
    });
    dropped.collect()
}

/// The subject of each unexpired CA, by public key. A renewed CA keeps its key.
fn trusted_cas(config: &Config, flag: &str) -> BTreeMap<Vec<u8>, String> {
    let read = |der: CertificateDer| {
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
        let entry = (certificate.public_key().raw.to_vec(), certificate.subject().to_string());
        certificate.validity().is_valid().then_some(entry)
    };
    let pem = config.file(flag).unwrap_or_default();
    CertificateDer::pem_slice_iter(&pem).flatten().filter_map(read).collect()
}

/// Refuses to let etcd serve clients with no certificate: they could read every Secret and write
/// any object.
pub fn check_etcd_client_auth(before: &Config, after: &Config) -> Vec<Check> {
    let opened = ETCD_FLAGS.as_chunks().0.iter().filter_map(|&[auth, ca, urls]| {
        // With a trusted CA file, etcd requires a certificate even if client-cert-auth is off.
        let verifies = |config: &Config| config.is_on(auth, false) || config.value(ca).is_some();
        let is_new_and_plain =
            |url: &&str| url.starts_with("http:") && !before.list(urls).contains(url);
        let how = match after.list(urls).into_iter().find(is_new_and_plain) {
            _ if !verifies(before) => return None,
            Some(url) => format!("on {url}"),
            None if !verifies(after) => format!("without --{auth} and --{ca}"),
            None => return None,
        };
        let summary = format!("{how}, etcd would serve anybody, with no certificate");
        Some(
            Check::guard(Guard::Authentication, summary)
                .next("Keep certificates required. To expose metrics, use listen-metrics-urls."),
        )
    });
    opened.collect()
}
