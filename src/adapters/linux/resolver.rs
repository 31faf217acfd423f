//! Host names in a static binary.

/// A static glibc still loads the modules that `/etc/nsswitch.conf` names, and those of an older
/// glibc crash it. `files` and `dns` are built in. Call this before any thread is started.
pub fn pin() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    #[expect(unsafe_code, reason = "glibc has no other way to overrule nsswitch.conf")]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both strings are static and end in NUL, and no other thread is in libc.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
