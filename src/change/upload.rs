//! `upload`: a local file whose content is embedded in the change.

use std::io::Read;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::file::{EditFile, SideFileFile};
use super::{Error, each, under};
use crate::yaml;

pub type OpenUpload<'a> = &'a dyn Fn(&Path) -> std::io::Result<Box<dyn Read>>;

/// Replaces each `upload` with `base64`, so that nothing in the content is expanded as a variable.
/// With `is_example`, the path may come from a parameter's example, so the file need not exist.
pub fn embed(
    edits: &mut [EditFile],
    directory: &Path,
    open: OpenUpload,
    is_example: bool,
) -> Result<(), Error> {
    each("edits", edits.iter_mut().enumerate(), |_, edit| {
        each("files", edit.files.iter_mut().enumerate(), |_, file| {
            let Some(name) = file.upload.take() else { return Ok(()) };
            let bytes = match read(open, &directory.join(&name)) {
                _ if file.base64.is_some() => Err("give upload or base64, not both".into()),
                Err(_) if is_example => Ok(Vec::new()),
                other => other.map_err(|why| format!("cannot upload {name}: {why}")),
            };
            file.base64 =
                Some(BASE64_STANDARD.encode(under("upload", bytes.map_err(Error::Invalid))?));
            Ok(())
        })
    })
}

fn read(open: OpenUpload, path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let limited = open(path).map(|file| file.take(yaml::MAX_BYTES as u64 + 1));
    limited.and_then(|mut file| file.read_to_end(&mut bytes)).map_err(|error| {
        let advice = match error.kind() {
            std::io::ErrorKind::NotFound => "; to send a change over SSH, pipe `quorate render`",
            _ => "",
        };
        format!("{}{advice}", crate::cause::root(&error))
    })?;
    yaml::decode(bytes).map(String::into_bytes).map_err(|error| error.to_string())
}

impl SideFileFile {
    /// The text from `content`, or decoded from `base64`.
    pub fn text(&self) -> Result<Option<String>, Error> {
        let Some(encoded) = &self.base64 else { return Ok(self.content.clone()) };
        let bytes = BASE64_STANDARD.decode(encoded.split_whitespace().collect::<String>());
        let text = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let invalid = || Error::Invalid("it is not UTF-8 text in base64".into());
        under("base64", text.map(Some).ok_or_else(invalid))
    }
}
