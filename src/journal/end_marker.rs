//! The marker file beside a journal that shows that its run has ended. Without it, a journal that
//! has lost its last lines would look like an interrupted run.

use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::lines;
use crate::host::{Error, reserve};
use crate::ports::Fs;
use crate::protocol::run::event::Start;
use crate::protocol::run::state::Outcome;
use crate::sha256;

pub const END_MARKER: &str = "ended.jsonl";
const FORMAT: u32 = 1;

/// The marker's first line. Its second is a copy of the journal's first line.
#[derive(Default, Serialize, Deserialize)]
struct Header {
    format: u32,
    outcome: Option<Outcome>,
    /// `None` if the journal was damaged before the marker was written.
    journal: Option<JournalDigest>,
}

#[derive(Serialize, Deserialize)]
struct JournalDigest {
    length: usize,
    digest: String,
}

pub struct EndMarker {
    /// `None` if the marker cannot be read. Its presence still shows that the run has ended.
    head: Option<Header>,
    bytes: Vec<u8>,
}

impl EndMarker {
    pub fn read(fs: &dyn Fs, directory: &Path) -> Option<Self> {
        let bytes = match fs.read(&directory.join(END_MARKER)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            other => other.unwrap_or_default(),
        };
        let head = lines::split(&bytes).next().and_then(lines::decode::<Header>);
        Some(Self { head: head.filter(|head| head.format <= FORMAT), bytes })
    }

    pub fn write(
        fs: &dyn Fs,
        directory: &Path,
        start: Option<&Start>,
        outcome: Option<Outcome>,
        journal: Option<&[u8]>,
    ) -> Result<(), Error> {
        let path = directory.join(END_MARKER);
        let journal =
            journal.map(|bytes| JournalDigest { length: bytes.len(), digest: sha256(bytes) });
        let head = lines::encode(&Header { format: FORMAT, outcome, journal });
        let text: Result<String, _> = [head].into_iter().chain(start.map(lines::encode)).collect();
        reserve::create(fs, &path, text.map_err(Error::content(&path))?.as_bytes())
    }

    pub fn is_readable(&self) -> bool {
        self.head.is_some()
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.head.as_ref()?.outcome
    }

    pub fn start(&self) -> Option<Start> {
        lines::decode(lines::split(&self.bytes).nth(1)?)
    }

    /// Whether the journal no longer starts with the bytes that it had when the marker was written.
    pub fn contradicts(&self, journal: &[u8]) -> bool {
        let holds = |extent: &JournalDigest| {
            journal.get(..extent.length).is_some_and(|bytes| sha256(bytes) == extent.digest)
        };
        self.head.as_ref().is_some_and(|head| !head.journal.as_ref().is_some_and(holds))
    }
}
