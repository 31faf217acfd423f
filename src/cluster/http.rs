//! One request with a deadline, for the API and for health endpoints.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use jiff::fmt::rfc2822::DateTimeParser;
use kube::client::{Body, ConfigExt};
use rustls::ClientConfig;

use super::{Error, tls};
use crate::cause;

const LARGEST_REPLY: usize = 32 << 20;
/// Long enough for a loaded master, short enough to try the next one.
pub const PATIENCE: Duration = Duration::from_secs(3);

pub struct Reply {
    pub status: u16,
    pub date: Option<jiff::Timestamp>,
    pub body: String,
}

#[derive(Clone)]
pub struct Http(kube::Client);

impl Http {
    /// As the kubelet's probes are: no credentials sent and no certificate checked.
    pub fn anonymous() -> Result<Self, Error> {
        Self::new(tls::client(tls::Trust::Anyone, None)?, None)
    }

    pub(super) fn new(tls: ClientConfig, user: Option<&kube::Config>) -> Result<Self, Error> {
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp());
        // A kept connection could vouch for a process that no longer listens.
        let client = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(0)
            .build::<_, Body>(connector);
        let token = user.map(ConfigExt::auth_layer).transpose();
        let token = token.map_err(|error| Error::Setup(cause::chain(&error)))?.flatten();
        let service = tower::ServiceBuilder::new()
            .option_layer(token)
            .map_err(tower::BoxError::from)
            .service(client);
        Ok(Self(kube::Client::new(service, "default")))
    }

    /// The error says, in a few words, why there was no reply.
    pub async fn get(
        &self,
        url: &str,
        headers: &[(String, String)],
        within: Duration,
    ) -> Result<Reply, String> {
        let request = headers
            .iter()
            .fold(http::Request::get(url), |request, (name, value)| request.header(name, value));
        self.send(request, Body::empty(), within).await
    }

    pub async fn write(
        &self,
        method: http::Method,
        url: &str,
        object: &serde_json::Value,
    ) -> Result<Reply, String> {
        let form = match method {
            http::Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = http::Request::builder().method(method).uri(url).header("content-type", form);
        self.send(request, object.to_string().into_bytes().into(), PATIENCE).await
    }

    async fn send(
        &self,
        request: http::request::Builder,
        body: Body,
        within: Duration,
    ) -> Result<Reply, String> {
        let exchange = async {
            let response = self.0.send(request.header("user-agent", "quorate").body(body)?).await?;
            let status = response.status().as_u16();
            let date = response
                .headers()
                .get("date")
                .map(|date| DateTimeParser::new().parse_timestamp(date));
            let date = date.and_then(Result::ok);
            let body =
                Limited::new(response.into_body(), LARGEST_REPLY).collect().await?.to_bytes();
            Ok::<_, tower::BoxError>(Reply {
                status,
                date,
                body: String::from_utf8_lossy(&body).into(),
            })
        };
        match tokio::time::timeout(within, Box::pin(exchange)).await {
            Ok(reply) => reply.map_err(|error| cause::root(error.as_ref())),
            Err(_) => Err(format!("no answer in {} s", within.as_secs())),
        }
    }
}

/// With Nagle's algorithm, each request after a TLS handshake would wait 40 ms for an ACK.
pub(super) fn tcp() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector
}

impl Reply {
    /// The sub-checks that a health endpoint names as failing.
    pub fn failing(&self) -> impl Iterator<Item = &str> {
        self.body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next())
    }

    /// Reads this as the answer of a health endpoint, naming the sub-checks that fail.
    pub fn healthy(&self) -> Result<(), String> {
        if (200..400).contains(&self.status) {
            return Ok(());
        }
        match self.failing().take(4).collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => Err(format!("HTTP {}", self.status)),
            some => Err(format!("HTTP {}, failing {some}", self.status)),
        }
    }
}
