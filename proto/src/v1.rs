//! Messages, clients and servers of the `hookproof.v1` package.
#![allow(clippy::all)]

tonic::include_proto!("hookproof.v1");

/// Replaces the derived implementation, which would print the secrets.
impl std::fmt::Debug for Signing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Signing").field("scheme", &self.scheme).finish_non_exhaustive()
    }
}
