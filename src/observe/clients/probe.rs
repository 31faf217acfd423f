//! Checks each capability against one specific apiserver, with no failover.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::CapabilityLoss;
use crate::cluster::api::{Api, items};
use crate::cluster::http::Http;
use crate::ports::http::Reply;
use crate::protocol::run::baseline::Capability;

const TIMEOUT: Duration = Duration::from_secs(5);
const KUBE_SYSTEM_PATH: &str = "/api/v1/namespaces/kube-system";
const SECRETS: &str = "/api/v1/secrets?limit=20";
/// Nobody runs pods in this namespace, so nobody has given its account rights.
const TOKEN_REQUEST: &str = "/api/v1/namespaces/kube-public/serviceaccounts/default/token";
/// The old token must outlast a run that waits for a person.
const TOKEN_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// The apiserver decrypts each object of such a list, and sends only its name.
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[derive(Clone, Copy)]
pub struct Apiserver<'a> {
    pub api: &'a Api,
    pub address: SocketAddr,
}

/// Why a request did not succeed.
#[derive(Debug)]
pub(super) enum Failure {
    Status(u16, String),
    NoAnswer(String),
}

impl Apiserver<'_> {
    pub async fn lost_capabilities(self, abilities: &[Capability]) -> Vec<CapabilityLoss> {
        let tried = join_all(abilities.iter().map(|ability| self.check_capability(ability))).await;
        tried.into_iter().filter_map(Result::err).collect()
    }

    pub(super) async fn check_capability(self, ability: &Capability) -> Result<(), CapabilityLoss> {
        match ability {
            Capability::SameData { uid } => match self.cluster_uid().await {
                Ok(found) if found == *uid => Ok(()),
                Ok(_) => {
                    Err(CapabilityLoss::Dangerous("it serves another cluster's objects".into()))
                }
                Err(failure) => Err(failure.into_loss("kube-system cannot be read")),
            },
            Capability::SecretsDecrypt => self
                .read_secrets()
                .await
                .map_err(|failure| failure.into_loss("Secrets cannot be read")),
            Capability::OldToken { token, .. } => self.accepts(token).await.map_err(|failure| {
                failure.into_loss("a service-account token from before the restart is not accepted")
            }),
            Capability::NewToken { peers } => {
                let token = self.issue_token().await;
                let (token, _) = token.map_err(|failure| {
                    failure.into_loss("it cannot issue a service-account token")
                })?;
                let what = "a token that it issues is not accepted";
                self.accepts(&token).await.map_err(|failure| failure.into_loss(what))?;
                for &peer in peers {
                    // A master that has gone down meanwhile says nothing about this one.
                    if let Err(failure @ Failure::Status(401, _)) =
                        self.at(peer).accepts(&token).await
                    {
                        return Err(failure.into_loss(&format!("{what} on {peer}")));
                    }
                }
                Ok(())
            }
            Capability::Kubelet { kubeconfig } => (self.serves_kubelet(kubeconfig).await)
                .map_err(|failure| failure.into_loss("the kubelet's credentials are not accepted")),
            Capability::Refused { token } => self.refuses(token.as_deref()).await,
            Capability::Proxies { path } => (self.get(path).await.map(drop))
                .map_err(|failure| failure.into_loss(&format!("{path} does not answer"))),
            Capability::Webhooks(trial) => trial.verify(self).await,
            Capability::Listens { address } => {
                match timeout(TIMEOUT, self.api.env.net.accepts(&address.to_string())).await {
                    Ok(true) => Ok(()),
                    _ => Err(CapabilityLoss::Refused(format!("it no longer listens at {address}"))),
                }
            }
            Capability::AnonymousHealth { path } => {
                match self.send(&self.api.anonymous, path, &[]).await {
                    Ok(_) | Err(Failure::Status(500, _)) => Ok(()),
                    Err(failure) => {
                        Err(failure.into_loss(&format!("an anonymous request for {path} fails")))
                    }
                }
            }
        }
    }

    pub(super) fn at(self, peer: std::net::IpAddr) -> Self {
        Self { address: SocketAddr::new(peer, self.address.port()), ..self }
    }

    pub(super) async fn cluster_uid(self) -> Result<String, Failure> {
        let namespace = self.object(KUBE_SYSTEM_PATH).await?;
        Ok(namespace["metadata"]["uid"].as_str().unwrap_or_default().into())
    }

    pub(super) async fn read_secrets(self) -> Result<(), Failure> {
        self.send(&self.api.http, SECRETS, &[("accept", ONLY_METADATA)]).await.map(drop)
    }

    /// Returns a token and its expiry, which the apiserver may set earlier than requested.
    pub(super) async fn issue_token(self) -> Result<(String, jiff::Timestamp), Failure> {
        let request = json!({
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenRequest",
            "spec": {"expirationSeconds": TOKEN_LIFETIME.as_secs()},
        });
        let issued: Value = serde_json::from_str(&self.post(TOKEN_REQUEST, &request).await?.body)
            .unwrap_or_default();
        let token = issued["status"]["token"].as_str().map(Into::into);
        let expires =
            issued["status"]["expirationTimestamp"].as_str().and_then(|at| at.parse().ok());
        token.zip(expires).ok_or(Failure::NoAnswer("the reply has no token".into()))
    }

    pub async fn new_token(self) -> Result<String, String> {
        let issued = self.issue_token().await.map(|(token, _)| token);
        issued.map_err(|failure| format!("the apiserver issues no token: {failure}"))
    }

    /// The ids of the service-account keys that it accepts. `None` if it does not list them, as with
    /// an issuer that is no HTTPS URL.
    pub async fn trusted_key_ids(self) -> Result<Option<BTreeSet<String>>, String> {
        match self.object("/openid/v1/jwks").await {
            Ok(set) => Ok(Some(
                items(&set["keys"]).filter_map(|it| Some(it["kid"].as_str()?.into())).collect(),
            )),
            Err(Failure::Status(404, _)) => Ok(None),
            Err(failure) => Err(format!("the apiserver does not list its keys: {failure}")),
        }
    }

    /// Whether the token authenticates. HTTP 403 counts, because it comes after authentication.
    pub(super) async fn accepts(self, token: &str) -> Result<(), Failure> {
        let bearer = format!("Bearer {token}");
        match self.send(&self.api.anonymous, "/api", &[("authorization", &bearer)]).await {
            Ok(_) | Err(Failure::Status(403, _)) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    async fn refuses(self, token: Option<&str>) -> Result<(), CapabilityLoss> {
        let bearer = token.map(|token| format!("Bearer {token}"));
        let credentials = bearer.iter().map(|bearer| ("authorization", bearer.as_str()));
        let headers: Vec<_> = credentials.chain([("accept", ONLY_METADATA)]).collect();
        let who = if token.is_some() { "an account with no rights" } else { "an anonymous client" };
        match self.send(&self.api.anonymous, SECRETS, &headers).await {
            Err(Failure::Status(401 | 403, _)) => Ok(()),
            Ok(_) => Err(CapabilityLoss::Dangerous(format!("{who} can list the Secrets"))),
            Err(failure) => Err(failure.into_loss(&format!("cannot check that {who} is refused"))),
        }
    }

    /// Every kubelet may list Services, whatever its node is called.
    async fn serves_kubelet(self, kubeconfig: &Path) -> Result<(), Failure> {
        let kubelet = Api::open(self.api.env, kubeconfig).await;
        let kubelet = kubelet.map_err(|error| Failure::NoAnswer(error.to_string()))?;
        self.send(&kubelet.http, "/api/v1/services?limit=1", &[]).await.map(drop)
    }

    pub(super) async fn object(self, path: &str) -> Result<Value, Failure> {
        serde_json::from_str(&self.get(path).await?.body)
            .map_err(|error| Failure::NoAnswer(error.to_string()))
    }

    pub(super) async fn get(self, path: &str) -> Result<Reply, Failure> {
        self.send(&self.api.http, path, &[]).await
    }

    pub(super) async fn post(self, path: &str, object: &Value) -> Result<Reply, Failure> {
        succeeded(self.api.http.write(Method::POST, &self.url(path), object).await)
    }

    async fn send(
        self,
        http: &Http,
        path: &str,
        headers: &[(&str, &str)],
    ) -> Result<Reply, Failure> {
        let headers: Vec<_> =
            headers.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        succeeded(http.get(&self.url(path), &headers, TIMEOUT).await)
    }

    fn url(self, path: &str) -> String {
        format!("https://{}{path}", self.address)
    }
}

fn succeeded(reply: Result<Reply, String>) -> Result<Reply, Failure> {
    let reply = reply.map_err(Failure::NoAnswer)?;
    if (200..300).contains(&reply.status) {
        return Ok(reply);
    }
    let status: Value = serde_json::from_str(&reply.body).unwrap_or_default();
    let message = status["message"].as_str().unwrap_or(reply.body.trim());
    Err(Failure::Status(reply.status, message.chars().take(300).collect()))
}

impl Failure {
    pub(super) fn into_loss(self, what: &str) -> CapabilityLoss {
        match self {
            Self::Status(401 | 403, _) => CapabilityLoss::Refused(format!("{what}: {self}")),
            _ => CapabilityLoss::Unanswered(format!("{what}: {self}")),
        }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Status(code, message) => write!(f, "HTTP {code} {message}"),
            Self::NoAnswer(reason) => f.write_str(reason),
        }
    }
}
