//! Fetching an OpenID Connect provider's discovery document, as an apiserver does.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Request, Uri};
use http_body_util::{BodyExt, Limited};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::rt::TokioExecutor;
use kube::client::Body;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::ParsedCertificate;
use tower::{BoxError, ServiceExt};

use super::http::tcp;
use super::tls::{self, Trust};
use crate::cause;
use crate::ports::OidcClient;
use crate::text::unbracket;

const TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_DOCUMENT: usize = 1 << 20;
const MOST_REDIRECTS: usize = 10;

impl OidcClient {
    /// What the provider calls itself in the discovery document at `url`.
    pub(super) async fn discover(&self, url: &str) -> Result<String, String> {
        let fetched = tokio::time::timeout(TIMEOUT, self.issuer_at(url)).await;
        let fetched = fetched.map_err(|_| format!("no answer in {} s", TIMEOUT.as_secs()))?;
        fetched.map_err(|error| cause::root(error.as_ref()))
    }

    async fn issuer_at(&self, url: &str) -> Result<String, BoxError> {
        let mut url: Uri = url.parse()?;
        for _ in 0..MOST_REDIRECTS {
            let reply = self.get_verified(&url).await?;
            let location = reply.headers().get("location").map(|to| to.to_str()).transpose()?;
            match (reply.status().as_u16(), location) {
                (300..400, Some(path)) if path.starts_with('/') => {
                    let mut parts = url.into_parts();
                    parts.path_and_query = Some(path.parse()?);
                    url = parts.try_into()?;
                }
                (300..400, Some(other)) => url = other.parse()?,
                (200, _) => {
                    let document: serde_json::Value =
                        serde_json::from_slice(reply.body()).unwrap_or_default();
                    let issuer = document["issuer"].as_str().map(Into::into);
                    return Ok(issuer.ok_or("its answer is no discovery document")?);
                }
                (status, _) => return Err(format!("HTTP {status}").into()),
            }
        }
        Err("it keeps redirecting".into())
    }

    /// Go takes a certificate that is itself among the roots, which is what `openssl req -x509`
    /// makes. rustls refuses that one for being an authority's, so it is checked here.
    async fn get_verified(&self, url: &Uri) -> Result<http::Response<Vec<u8>>, BoxError> {
        let roots: Vec<_> = CertificateDer::pem_slice_iter(&self.roots).flatten().collect();
        if roots.is_empty() {
            return Err("there is no certificate to trust".into());
        }
        let trust = Trust::Roots { roots: roots.clone(), alias: None };
        let refusal = match self.get(url, trust).await {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        let seen = Arc::default();
        let reply = self.get(url, Trust::Witness(Arc::clone(&seen))).await;
        let Some(leaf) = seen.get().filter(|leaf| roots.contains(leaf)) else {
            return Err(refusal);
        };
        let name = unbracket(url.host().unwrap_or_default()).try_into()?;
        rustls::client::verify_server_name(&ParsedCertificate::try_from(leaf)?, &name)?;
        let current = x509_parser::parse_x509_certificate(leaf)?.1.validity().is_valid();
        if current { reply } else { Err("its certificate is not valid at this time".into()) }
    }

    async fn get(&self, url: &Uri, trust: Trust) -> Result<http::Response<Vec<u8>>, BoxError> {
        let host = unbracket(url.host().unwrap_or_default());
        let (proxy, target) = (self.proxy_for(host)?, self.aliased(host, url)?);
        let connect = tower::service_fn(move |url: Uri| {
            let (proxy, target) = (proxy.clone(), target.clone());
            async move {
                match proxy {
                    Some(proxy) => Ok::<_, BoxError>(tunnel(proxy)?.oneshot(url).await?),
                    None => Ok(tcp().oneshot(target).await?),
                }
            }
        });
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls::client(trust, None)?)
            .https_only()
            .enable_http1()
            .wrap_connector(connect);
        let request = Request::get(url).header("user-agent", "quorate").body(Body::empty())?;
        let client = Client::builder(TokioExecutor::new()).build(connector);
        let (head, body) = client.request(request).await?.into_parts();
        let body = Limited::new(body, LARGEST_DOCUMENT).collect().await?.to_bytes();
        Ok(http::Response::from_parts(head, body.into()))
    }

    fn aliased(&self, host: &str, url: &Uri) -> Result<Uri, BoxError> {
        let address = self.hosts.lines().find_map(|line| {
            let mut words = line.split('#').next()?.split_whitespace();
            let address: IpAddr = words.next()?.parse().ok()?;
            words.any(|name| name.eq_ignore_ascii_case(host)).then_some(address)
        });
        let Some(address) = address else { return Ok(url.clone()) };
        let server = std::net::SocketAddr::new(address, url.port_u16().unwrap_or(443));
        Ok(format!("https://{server}").parse()?)
    }

    fn proxy_for(&self, host: &str) -> Result<Option<Uri>, BoxError> {
        let variable = |name: &str| {
            let spellings = [name.to_uppercase(), name.into()];
            spellings.iter().filter_map(|name| self.environment.get(name)).find(|v| !v.is_empty())
        };
        let exempt = variable("no_proxy").map_or("", String::as_str).split(',');
        let mut exempt = exempt.chain(["localhost", "127.0.0.0/8", "::1"]);
        let proxy = variable("https_proxy").filter(|_| !exempt.any(|e| covers(e.trim(), host)));
        let with_scheme =
            |url: &String| if url.contains("://") { url.clone() } else { format!("http://{url}") };
        Ok(proxy.map(|url| with_scheme(url).parse()).transpose()?)
    }
}

fn tunnel(
    proxy: Uri,
) -> Result<Tunnel<hyper_util::client::legacy::connect::HttpConnector>, BoxError> {
    let user = proxy.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
    let user = user.map(|(user, _)| percent_encoding::percent_decode_str(user).collect::<Vec<_>>());
    let tunnel = Tunnel::new(proxy, tcp());
    Ok(match user {
        Some(user) => tunnel.with_auth(format!("Basic {}", BASE64_STANDARD.encode(user)).parse()?),
        None => tunnel,
    })
}

/// Whether an entry of `NO_PROXY` is for this host.
fn covers(entry: &str, host: &str) -> bool {
    let (network, length) = entry.split_once('/').unwrap_or((entry, "128"));
    let bits = |address: &str| match address.parse().ok()? {
        IpAddr::V4(address) => Some((true, u128::from(address.to_bits()) << 96)),
        IpAddr::V6(address) => Some((false, address.to_bits())),
    };
    if let (Some(network), Some(host), Ok(length)) = (bits(network), bits(host), length.parse()) {
        return network.0 == host.0 && (network.1 ^ host.1).leading_zeros() >= length;
    }
    let domain = entry.split(':').next().unwrap_or_default().trim_start_matches('*').to_lowercase();
    let (host, suffix) = (host.to_lowercase(), format!(".{}", domain.trim_start_matches('.')));
    entry == "*" || !domain.is_empty() && (host == domain || host.ends_with(&suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_is_used_unless_the_host_is_exempt() {
        let variables =
            [("https_proxy", "proxy.invalid:3128"), ("NO_PROXY", "a.test, .b.test,192.0.2.0/25")];
        let environment = variables.map(|(name, value)| (name.into(), value.into())).into();
        let client = OidcClient { environment, ..OidcClient::default() };
        for host in ["a.test", "x.A.test", "x.b.test", "192.0.2.127", "127.0.0.2", "localhost"] {
            assert_eq!(client.proxy_for(host).unwrap(), None, "{host}");
        }
        for host in ["xa.test", "b.test", "192.0.2.128", "2001:db8::1"] {
            assert_eq!(client.proxy_for(host).unwrap().unwrap(), "http://proxy.invalid:3128/");
        }
    }

    #[test]
    fn a_host_alias_of_the_pod_is_followed() {
        let hosts = "# 192.0.2.9 sso.test\n192.0.2.1\ta.test sso.test\n".into();
        let client = OidcClient { hosts, ..OidcClient::default() };
        let target = client.aliased("sso.test", &"https://sso.test/x".parse().unwrap());
        assert_eq!(target.unwrap(), "https://192.0.2.1:443/");
    }
}
