//! Rewriting stored objects with a new encryption key, and removing their unencrypted copies.

pub mod plaintext;
pub mod reencrypt;
