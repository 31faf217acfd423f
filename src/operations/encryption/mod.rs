//! Rotating the encryption key, rewriting stored objects with it, and removing their unencrypted
//! copies.

pub mod plaintext;
pub mod reencrypt;
pub mod retired;
pub mod rotation;
