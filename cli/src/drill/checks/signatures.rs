//! The checks that send an event with an incorrect, missing or malformed signature.

use hookproof_proto::{
    Signer,
    signing::{Mechanism, to_unix_seconds},
    v1,
};
use hookproof_runtime::virtual_time::get_wall_time;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    file::Drill,
    forgery::{
        expect_rejection, format_pass_message, require_authentication, require_signed_body,
        run_forgery_check,
    },
    masking::truncate_credential,
    mutations::{build_malformed_signatures, change_one_byte, generate_unknown_secret},
    request::Request,
    test_run::TestRun,
};

pub const TAMPERED_BODY: Check<'static> = Check {
    name: "tampered-body",
    stage: Stage::Concurrent,
    advice: "verify the signature over the raw body before anything else, and respond to a \
        mismatch with 401",
    procedure: Procedure::BuiltIn(|context| Box::pin(check_tampered_body(context))),
};

pub const WRONG_SECRET: Check<'static> = Check {
    name: "wrong-secret",
    stage: Stage::Concurrent,
    advice: "compute the signature with your own secret, compare, and respond to a mismatch \
        with 401",
    procedure: Procedure::BuiltIn(|context| Box::pin(check_wrong_secret(context))),
};

pub const MISSING_SIGNATURE: Check<'static> = Check {
    name: "missing-signature",
    stage: Stage::Concurrent,
    advice: "respond with 401 when a signature header is absent, as when it is wrong",
    procedure: Procedure::BuiltIn(|context| Box::pin(check_missing_signature(context))),
};

pub const MALFORMED_SIGNATURE: Check<'static> = Check {
    name: "malformed-signature",
    stage: Stage::Concurrent,
    advice: "compare complete signatures of equal length, and respond with 401 to any error \
        in decoding or comparing them",
    procedure: Procedure::BuiltIn(|context| Box::pin(check_malformed_signature(context))),
};

/// Sends the genuine body with the signature of a body that differs in one byte. A receiver that
/// does not verify then applies a valid event, which the probe shows.
async fn check_tampered_body(context: &CheckContext<'_>) -> CheckResult {
    require_signed_body(context)?;
    let build_forgeries = |genuine: &Request| {
        vec![genuine.with_mutation("with a byte changed after signing", |shot| {
            shot.signed_payload = Some(change_one_byte(&shot.payload, &shot.event_id).into());
        })]
    };
    run_forgery_check(context, "a body changed by one byte", build_forgeries).await
}

async fn check_wrong_secret(context: &CheckContext<'_>) -> CheckResult {
    let build_forgeries = |genuine: &Request| {
        let unknown_secret =
            generate_unknown_secret(&context.drill.signer.scheme, &genuine.secrets[0]);
        vec![genuine.with_secrets("a wrong secret", &[&unknown_secret])]
    };
    run_forgery_check(context, "a signature by another secret", build_forgeries).await
}

async fn check_missing_signature(context: &CheckContext<'_>) -> CheckResult {
    let scheme = &context.drill.signer.scheme;
    let build_forgeries = |genuine: &Request| {
        let mut header_names = vec![scheme.signature_header.to_string()];
        let mut forgeries = vec![remove_headers(genuine, &header_names)];
        if let Some(timestamp_header) = &scheme.timestamp_header {
            header_names.push(timestamp_header.to_string());
            forgeries.push(remove_headers(genuine, &header_names));
        }
        forgeries
    };
    run_forgery_check(context, "a request with no signature", build_forgeries).await
}

fn remove_headers(request: &Request, header_names: &[String]) -> Request {
    request.with_mutation(format!("without {}", header_names.join(" and ")), |shot| {
        shot.remove_headers = header_names.into();
    })
}

async fn check_malformed_signature(context: &CheckContext<'_>) -> CheckResult {
    require_authentication(context)?;
    let drill = context.drill;
    let test = async |test_run: &TestRun<'_>| {
        expect_rejection(test_run, |genuine| match drill.signer.scheme.mechanism {
            Mechanism::Credential { prefix } => {
                Ok(build_malformed_credentials(drill, genuine, prefix))
            }
            _ => build_signature_forgeries(test_run, genuine),
        })
        .await
    };
    context.run_test(test).await?;
    Ok(format_pass_message(context, "rejected signatures that are truncated, empty or undecodable"))
}

fn build_signature_forgeries(
    test_run: &TestRun<'_>,
    genuine: &Request,
) -> Result<Vec<Request>, CheckError> {
    // Each forgery must have the timestamp that its signature was derived from.
    let mut genuine = genuine.clone();
    genuine.shot.timestamp = Some(to_unix_seconds(get_wall_time()).to_string());
    let (headers, changes) = test_run.session.sign_request(&test_run.get_ids(), &genuine)?;
    let body = changes.body.as_deref().unwrap_or(&genuine.shot.payload);
    let signer = &test_run.drill.signer;
    let valid_signature = signer.find_signature(&headers, body).ok_or_else(|| {
        CheckError::new_skip(format!("the body of {} cannot hold a signature", genuine.label))
    })?;
    let header_name = signer.scheme.signature_header.to_string();
    let build_forgery = |(description, signature): (&str, String)| {
        genuine.with_mutation(format!("with {description}"), |shot| {
            if changes.body.is_some() {
                let text = String::from_utf8_lossy(body);
                shot.payload = text.replacen(&valid_signature, &signature, 1).into();
                shot.remove_headers.push(header_name.clone());
            } else {
                shot.set_headers.insert(header_name.clone(), signature);
            }
        })
    };
    Ok(build_malformed_signatures(&valid_signature).map(build_forgery).into())
}

/// Reports show `set_headers`, so a part of the real secret is never put there.
fn build_malformed_credentials(drill: &Drill, genuine: &Request, prefix: &str) -> Vec<Request> {
    let header_name = drill.signer.scheme.signature_header.to_string();
    let mut forgeries = Vec::from(
        [
            ("an empty credential", prefix.trim_end().to_owned()),
            ("a credential that cannot be decoded", format!("{prefix}!!!!")),
            ("a credential in no known format", "not-a-credential".into()),
            ("an empty header", String::new()),
        ]
        .map(|(description, value)| {
            genuine.with_mutation(format!("with {description}"), |shot| {
                shot.set_headers.insert(header_name.clone(), value);
            })
        }),
    );
    let truncated = truncate_credential(&genuine.secrets[0]).to_owned();
    let signing = v1::Signing { secrets: vec![truncated.clone()], ..drill.signing.clone() };
    if Signer::new(&signing).is_ok() && !drill.signing.secrets.contains(&truncated) {
        forgeries
            .push(genuine.with_secrets("all but the last character of the secret", &[&truncated]));
    }
    forgeries
}
