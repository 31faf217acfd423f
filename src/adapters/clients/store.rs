//! A directory or an S3 bucket. S3 is reached with quorate's own TLS set-up.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{Client, connect};
use hyper_util::rt::TokioExecutor;
use object_store::aws::AmazonS3Builder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};
use object_store::local::LocalFileSystem;
use object_store::{ClientOptions, ObjectStore, RetryConfig};

use super::http::tcp;
use super::tls::{self, Pem, Trust};
use crate::cause;
use crate::ports::{S3Access, SetupError, StoreAccess};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For one part of an upload, on a slow line.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);

pub fn open(access: &StoreAccess) -> Result<Arc<dyn ObjectStore>, SetupError> {
    let setup = |error: object_store::Error| SetupError::Other(cause::root(&error));
    Ok(match access {
        StoreAccess::Directory(path) => {
            Arc::new(LocalFileSystem::new_with_prefix(path).map_err(setup)?.with_fsync(true))
        }
        StoreAccess::S3(access) => Arc::new(builder(access)?.build().map_err(setup)?),
    })
}

fn builder(access: &S3Access) -> Result<AmazonS3Builder, SetupError> {
    let mut builder = AmazonS3Builder::new()
        .with_http_connector(Transport::new(access)?)
        .with_retry(RetryConfig { max_retries: 4, ..RetryConfig::default() })
        .with_allow_http(true)
        .with_disable_bulk_delete(true)
        .with_bucket_name(&access.bucket)
        .with_region(&access.region)
        .with_access_key_id(&access.key_id)
        .with_secret_access_key(&access.secret);
    if let Some(endpoint) = &access.endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    Ok(access.token.iter().fold(builder, |builder, token| builder.with_token(token)))
}

#[derive(Debug, Clone)]
struct Transport(Client<HttpsConnector<connect::HttpConnector>, HttpRequestBody>);

impl Transport {
    fn new(access: &S3Access) -> Result<Self, SetupError> {
        let trust = match &access.ca {
            Some(ca) => Trust::Roots { roots: Pem::read(ca)?.certificates()?, alias: None },
            None if access.endpoint.as_ref().is_some_and(|it| it.starts_with("http:")) => {
                Trust::Anyone
            }
            None => {
                let reason = "this host has no bundle of CAs; set backup.s3.ca";
                return Err(SetupError::Other(reason.into()));
            }
        };
        let mut tcp = tcp();
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls::client(trust, None)?);
        let connector = connector.https_or_http().enable_http1().wrap_connector(tcp);
        Ok(Self(Client::builder(TokioExecutor::new()).build(connector)))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let reply = tokio::time::timeout(REQUEST_TIMEOUT, self.0.request(request)).await;
        let reply = reply.map_err(|late| HttpError::new(HttpErrorKind::Timeout, late))?;
        let reply = reply.map_err(|error| match error.is_connect() {
            true => HttpError::new(HttpErrorKind::Connect, error),
            false => HttpError::new(HttpErrorKind::Interrupted, error),
        })?;
        let broken = |error| HttpError::new(HttpErrorKind::Interrupted, error);
        Ok(reply.map(|body| HttpResponseBody::new(body.map_err(broken))))
    }
}
