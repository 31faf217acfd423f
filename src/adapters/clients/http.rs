//! HTTP and HTTPS, with a new connection for each request that does not ask to keep one.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::header::CONNECTION;
use http::{HeaderValue, Request};
use http_body_util::{BodyExt, Limited};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use jiff::fmt::rfc2822::DateTimeParser;
use kube::client::{Body, ConfigExt};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use super::tls::{self, Trust};
use crate::cause;
use crate::ports::SetupError;
use crate::ports::http::{HttpClient, Reply};

const LARGEST_REPLY: usize = 32 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Client(kube::Client);

impl Client {
    /// With a `user`, each request has that user's token.
    pub fn new(tls: ClientConfig, user: Option<&kube::Config>) -> Result<Self, SetupError> {
        Self::asking_for(None, tls, user)
    }

    /// With a `name`, the handshake asks for that in place of the URL's host.
    fn asking_for(
        name: Option<ServerName<'static>>,
        tls: ClientConfig,
        user: Option<&kube::Config>,
    ) -> Result<Self, SetupError> {
        let mut connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = name {
            connector = connector.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let client = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .build::<_, Body>(connector.enable_http1().wrap_connector(tcp()));
        let token = user.map(ConfigExt::auth_layer).transpose();
        let token = token.map_err(|error| SetupError::Other(cause::chain(&error)))?.flatten();
        let service = tower::ServiceBuilder::new()
            .option_layer(token)
            .map_err(tower::BoxError::from)
            .service(client);
        Ok(Self(kube::Client::new(service, "default")))
    }

    pub async fn get(&self, url: &str) -> Result<Reply, String> {
        self.send(Request::get(url).body(Vec::new()).map_err(|error| error.to_string())?).await
    }
}

#[async_trait(?Send)]
impl HttpClient for Client {
    async fn send(&self, mut request: Request<Vec<u8>>) -> Result<Reply, String> {
        request.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
        let exchange = async {
            let response = self.0.send(request.map(Body::from)).await?;
            let status = response.status().as_u16();
            let date = response.headers().get("date");
            let date = date.and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
            let body =
                Limited::new(response.into_body(), LARGEST_REPLY).collect().await?.to_bytes();
            Ok::<_, tower::BoxError>(Reply {
                status,
                date,
                body: String::from_utf8_lossy(&body).into(),
            })
        };
        exchange.await.map_err(|error| cause::root(error.as_ref()))
    }
}

/// It is set up by its first request, since most of those that are made never send one.
#[derive(Default)]
pub struct Anonymous(OnceCell<Result<Client, SetupError>>);

#[async_trait(?Send)]
impl HttpClient for Anonymous {
    async fn send(&self, request: Request<Vec<u8>>) -> Result<Reply, String> {
        let client = self.0.get_or_init(|| Client::new(tls::client(Trust::Anyone, None)?, None));
        client.as_ref().map_err(ToString::to_string)?.send(request).await
    }
}

/// A server shows its certificate before it asks for the client's, so none is needed.
pub async fn served_certificate(url: &str) -> Result<Vec<u8>, String> {
    let seen = Arc::default();
    let client =
        tls::client(Trust::Witness(Arc::clone(&seen)), None).and_then(|it| Client::new(it, None));
    let client = client.map_err(|error| error.to_string())?;
    let reply = tokio::time::timeout(HANDSHAKE_TIMEOUT, client.get(url)).await;
    match (seen.get(), reply) {
        (Some(leaf), _) => Ok(leaf.to_vec()),
        (None, Ok(Err(reason))) => Err(reason),
        (None, _) => Err("it showed no certificate".into()),
    }
}

/// Any reply will do, since it comes after the handshake.
pub async fn handshake(url: &str, name: &str, ca: &[u8]) -> Result<(), String> {
    let name = ServerName::try_from(name.to_owned()).map_err(|error| error.to_string())?;
    let tls = tls::client(Trust::Roots { roots: vec![ca.to_vec().into()], alias: None }, None);
    let client = tls.and_then(|tls| Client::asking_for(Some(name), tls, None));
    let client = client.map_err(|error| error.to_string())?;
    let reply = tokio::time::timeout(HANDSHAKE_TIMEOUT, client.get(url)).await;
    reply.map_err(|_| "no answer")?.map(drop)
}

/// With Nagle's algorithm, each request after a TLS handshake would wait 40 ms for an ACK.
pub fn tcp() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector
}
