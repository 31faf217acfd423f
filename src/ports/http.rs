//! One HTTP request.

use async_trait::async_trait;

/// It has its credentials and its trusted certificates, and keeps no connection unless a request's
/// `connection` header says so: a kept one could vouch for a process that no longer listens.
#[async_trait(?Send)]
pub trait HttpClient {
    /// The error says, in a few words, why there was no reply. The caller sets the deadline.
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<Reply, String>;
}

pub struct Reply {
    pub status: u16,
    pub date: Option<jiff::Timestamp>,
    pub body: String,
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
