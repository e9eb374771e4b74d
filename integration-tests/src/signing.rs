//! Signing configurations for tests.

use std::time::SystemTime;

use hookproof_proto::{Signer, v1};

use crate::receiver::RecordedRequest;

/// A secret that is valid in every HMAC scheme.
pub const SECRET: &str = "whsec_dGVzdC1zZWNyZXQtb2YtdHdlbnR5LWZvdXI=";

/// An empty `scheme` selects the default scheme.
pub fn build_signing(scheme: &str, secret: &str) -> v1::Signing {
    v1::Signing { scheme: scheme.into(), secrets: vec![secret.into()], ..Default::default() }
}

pub fn has_valid_signature(signing: &v1::Signing, request: &RecordedRequest) -> bool {
    let signer = Signer::new(signing).expect("the signing configuration is valid");
    signer.verify(&request.headers, &request.body, SystemTime::now()).is_ok()
}
