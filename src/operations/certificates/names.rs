//! Adding names to the apiserver's certificate. Its key stays, so one rename puts the new
//! certificate in place, and the apiserver loads that by itself.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, DnsName};
use x509_cert::der::asn1::{Ia5String, OctetString};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::{Certificate, TbsCertificate, der};

use super::issuer::{Issuer, find_ca};
use crate::change::Component::Apiserver;
use crate::cluster::certificates::is_served;
use crate::engine::steps::{Executor, Operation};
use crate::host::manifests::Manifests;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::plan::{self, Facts, FileEntry, Plan, SideEdit};
use crate::protocol::run::event::{Direction, Fault};
use crate::text::unbracket;
use crate::{cause, targets};

const FLAG: &str = "tls-cert-file";

/// A host name or an address as a person types it, in the form that a certificate has.
pub fn parse_name(typed: &str) -> Result<String, String> {
    let text = typed.trim().to_lowercase();
    if let Ok(address) = unbracket(&text).parse::<IpAddr>() {
        return Ok(address.to_string());
    }
    let name = text.strip_suffix('.').unwrap_or(&text);
    let host = name.strip_prefix("*.").unwrap_or(name);
    match DnsName::try_from(host) {
        _ if name.contains(['/', ':']) => {
            Err("give only the host, with no scheme, port or path".into())
        }
        _ if !name.is_ascii() => Err("write a name with other letters in its xn-- form".into()),
        // kubeadm would refuse an underscore at the next join.
        Ok(_) if !host.contains('_') && !host.ends_with('.') => Ok(name.into()),
        _ => Err("it is neither a host name nor an IP address".into()),
    }
}

fn general_name(name: &str) -> der::Result<GeneralName> {
    Ok(match name.parse::<IpAddr>() {
        Ok(address) => address.into(),
        Err(_) => GeneralName::DnsName(Ia5String::new(name)?),
    })
}

/// Returns whether a name was missing. Every other name stays, whatever its kind.
fn add_names(certificate: &mut TbsCertificate, names: &[String]) -> der::Result<bool> {
    let extension = certificate.extensions.iter_mut().flatten();
    let extension = extension.into_iter().find(|it| it.extn_id == SubjectAltName::OID);
    let extension = extension.ok_or(der::ErrorKind::OidUnknown { oid: SubjectAltName::OID })?;
    let mut all = SubjectAltName::from_der(extension.extn_value.as_bytes())?;
    let count = all.0.len();
    for name in names {
        let name = general_name(name)?;
        if !all.0.contains(&name) {
            all.0.push(name);
        }
    }
    extension.extn_value = OctetString::new(all.to_der()?)?;
    Ok(all.0.len() > count)
}

pub struct AddNames(pub Vec<String>);

#[async_trait(?Send)]
impl Operation for AddNames {
    async fn plan(&self, master: &Master, _: bool) -> Result<Proposal, Fault> {
        let facts = targets::facts(master).await?;
        let plan = plan(master, &self.0, &facts).map_err(Fault::refusal)?;
        Ok(Proposal::new(master, plan, facts.version.ok()))
    }

    async fn pending_checks(
        &self,
        _: &Executor<'_>,
        run: &Run,
        node: &Node,
        _: Duration,
    ) -> Result<Vec<String>, Fault> {
        let names = if run.state.direction == Direction::Forward { &self.0[..] } else { &[] };
        Ok(Vec::from_iter(prove(node, names).await.err()))
    }
}

fn certificate_path(live: &Manifests) -> Result<PathBuf, String> {
    live.host_file(Apiserver, FLAG).ok_or(format!("{Apiserver} has no --{FLAG} on the host"))
}

pub fn plan(master: &Master, names: &[String], facts: &Facts) -> Result<Plan, String> {
    let (profile, live) = (master.profile(), Manifests::live(master.env.fs, master.profile()));
    if profile.template.is_some() {
        return Err(format!(
            "{} issues the certificates at each restart, and would drop the name",
            profile.name
        ));
    }
    let named = certificate_path(&live)?;
    let path = facts.disk.resolve(&named)?;
    let bad = |why: String| format!("{}: {why}", path.display());
    let before = facts.disk.read_entry(&path)?.ok_or_else(|| bad("it is missing".into()))?;
    let pem = before.content.as_deref().unwrap_or_default();
    let old = CertificateDer::from_pem_slice(pem).map_err(|error| bad(error.to_string()))?;
    let lacks_one =
        Certificate::from_der(&old).and_then(|mut it| add_names(&mut it.tbs_certificate, names));
    if !lacks_one.map_err(|error| bad(format!("its names cannot be read: {error}")))? {
        return Ok(Plan::default());
    }
    let issuer = Issuer::of(master.env, &live, &path, pem)?;
    let new = issuer.reissue(&String::from_utf8_lossy(pem), |it| add_names(it, names).map(drop));
    let after = FileEntry { content: Some(new.map_err(bad)?.into()), ..before.clone() };

    // A file that is mounted by itself keeps its old content in the running container.
    let flags = live.flags(Apiserver);
    let mount = live.find(Apiserver).and_then(|(_, it)| it.mount_containing(flags.last(FLAG)?));
    let is_mounted_alone = mount.is_some_and(|(_, rest)| rest.as_os_str().is_empty());
    let readers = BTreeSet::from_iter(is_mounted_alone.then_some(Apiserver));
    let (before, after) = (Some(before), Some(after));
    let edit = SideEdit { path, before, after, secret: false, readers: readers.clone() };
    plan::rewrite_files(vec![edit], readers, profile, facts).map_err(|error| cause::chain(&error))
}

/// Fails unless this master's apiserver serves the certificate in its file, and a client that asks
/// for each name accepts what it gets.
pub async fn prove(node: &Node, names: &[String]) -> Result<(), String> {
    let (env, path) = (node.env, certificate_path(&node.live_manifests)?);
    let url = format!("https://{}/livez", node.apiserver());
    if !is_served(env, &path, &url).await.map_err(|why| format!("{Apiserver}: {why}"))? {
        return Err(format!("{Apiserver} has not loaded {}", path.display()));
    }
    for name in names {
        let pem = env.fs.read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        let (_, ca) = find_ca(env, &node.live_manifests, &path, &pem)?;
        let shaken = env.clients.handshake(&url, &name.replace('*', "any"), &ca).await;
        shaken.map_err(|why| format!("a handshake with {Apiserver} as {name} fails: {why}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_taken_as_people_type_it_or_refused_with_the_cause() {
        for (typed, name) in [
            (" API.Example.com. ", "api.example.com"),
            ("*.k8s.example.com", "*.k8s.example.com"),
            ("[2001:DB8:0::1]", "2001:db8::1"),
            ("192.0.2.7", "192.0.2.7"),
        ] {
            assert_eq!(parse_name(typed).as_deref(), Ok(name));
        }
        for (typed, cause) in [
            ("https://api.example.com", "only the host"),
            ("192.0.2.7:6443", "only the host"),
            ("192.0.2.0/24", "only the host"),
            ("bücher.example", "xn--"),
            ("192.0.2.300", "neither"),
            ("a_b.example", "neither"),
            ("a.example,b.example", "neither"),
            ("a..", "neither"),
            ("*", "neither"),
            ("", "neither"),
        ] {
            assert!(parse_name(typed).is_err_and(|it| it.contains(cause)), "{typed}");
        }
    }
}
