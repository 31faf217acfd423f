//! One request with a deadline, for the API and for health endpoints.

use std::rc::Rc;
use std::time::Duration;

use http::{Method, Request, request};

use crate::ports::http::{HttpClient, Reply};

/// Long enough for a busy master to answer, and short enough to leave time to try the next one.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Http(pub Rc<dyn HttpClient>);

impl Http {
    /// The error says, in a few words, why there was no reply.
    pub async fn get(
        &self,
        url: &str,
        headers: &[(String, String)],
        timeout: Duration,
    ) -> Result<Reply, String> {
        let request = headers
            .iter()
            .fold(Request::get(url), |request, (name, value)| request.header(name, value));
        self.send(request, Vec::new(), timeout).await
    }

    pub async fn write(
        &self,
        method: Method,
        url: &str,
        object: &serde_json::Value,
    ) -> Result<Reply, String> {
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request =
            Request::builder().method(method).uri(url).header("content-type", content_type);
        self.send(request, object.to_string().into(), REQUEST_TIMEOUT).await
    }

    /// One of thousands in a row, so it keeps its connection, and asks for no content in reply.
    pub async fn patch_nothing(&self, url: &str) -> Result<Reply, String> {
        let request = Request::patch(url)
            .header("content-type", "application/merge-patch+json")
            .header("accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1")
            .header("connection", "keep-alive");
        self.send(request, b"{}".into(), REQUEST_TIMEOUT * 5).await
    }

    async fn send(
        &self,
        request: request::Builder,
        body: Vec<u8>,
        timeout: Duration,
    ) -> Result<Reply, String> {
        let request = request.header("user-agent", "quorate").body(body);
        let request = request.map_err(|error| crate::cause::root(&error))?;
        let reply = tokio::time::timeout(timeout, self.0.send(request)).await;
        reply.unwrap_or_else(|_| Err(format!("no answer in {} s", timeout.as_secs())))
    }
}
