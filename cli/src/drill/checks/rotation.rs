//! `rotation`: every current secret must be accepted, and every retired secret rejected.

use hookproof_proto::{signing::SdkQuirk, text::format_count};

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    forgery::{expect_rejection, require_authentication, tolerate_sdk_quirk},
    mutations::generate_unknown_secret,
    test_run::TestRun,
};

pub const CHECK: Check<'static> = Check {
    name: "rotation",
    stage: Stage::Concurrent,
    advice: "accept a request if any of its signatures matches any current secret, and reject \
        all others",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

/// The secrets that sign one request.
enum SecretSelection {
    Current { index: usize },
    Retired { index: usize },
    UnknownThenNewest,
    NewestThenUnknown,
}

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let current_count = context.drill.signing.secrets.len();
    let retired_count = context.drill.retired_secrets.len();
    let scheme = &context.drill.signer.scheme;
    let has_one_secret = current_count == 1 && retired_count == 0;
    require_authentication(context)?;
    if has_one_secret && !scheme.has_multiple_signatures() {
        return Err(CheckError::new_skip("needs a second secret, or retired_secrets"));
    }
    let mut selections = Vec::new();
    selections.extend((0..current_count).map(|index| SecretSelection::Current { index }));
    selections.extend((0..retired_count).map(|index| SecretSelection::Retired { index }));
    if scheme.has_multiple_signatures() {
        selections.extend([SecretSelection::UnknownThenNewest, SecretSelection::NewestThenUnknown]);
    }
    context.run_tests(selections, test_secrets).await.map_err(|error| {
        // A custom format with tagged entries does not show that its provider ever repeats one.
        if has_one_secret && context.drill.signing.custom.is_some() {
            error.downgrade_to_warning("this matters if the provider sends several signatures")
        } else {
            error
        }
    })?;
    if has_one_secret {
        return Ok("accepted two signatures in one header, in either order".into());
    }
    Ok(format!(
        "accepted {}, rejected {retired_count} retired",
        format_count(current_count, "secret")
    ))
}

async fn test_secrets(
    test_run: &TestRun<'_>,
    selection: SecretSelection,
) -> Result<(), CheckError> {
    let current_secrets = &test_run.drill.signing.secrets;
    let newest = &current_secrets[0];
    let unknown = &generate_unknown_secret(&test_run.drill.signer.scheme, newest);
    match selection {
        SecretSelection::Current { index } => {
            expect_acceptance(test_run, &format!("secrets[{index}]"), &[&current_secrets[index]])
                .await
        }
        SecretSelection::Retired { index } => {
            let description = format!("retired_secrets[{index}]");
            let retired = &test_run.drill.retired_secrets[index];
            expect_rejection(test_run, |genuine| {
                Ok(vec![genuine.with_secrets(description, &[retired])])
            })
            .await
        }
        SecretSelection::UnknownThenNewest => {
            expect_acceptance(test_run, "an unknown secret and then secrets[0]", &[unknown, newest])
                .await
        }
        SecretSelection::NewestThenUnknown => {
            expect_acceptance(test_run, "secrets[0] and then an unknown secret", &[newest, unknown])
                .await
                .map_err(|error| {
                    tolerate_sdk_quirk(test_run.context, SdkQuirk::ChecksOnlyLastSignature, error)
                })
        }
    }
}

/// The primary event must be applied when it is signed with `secrets`.
async fn expect_acceptance(
    test_run: &TestRun<'_>,
    description: &str,
    secrets: &[&str],
) -> Result<(), CheckError> {
    let event_index = test_run.session.get_primary_event_index();
    let genuine = test_run.advance_to_event(event_index).await?;
    test_run.apply_request(event_index, &genuine.with_secrets(description, secrets)).await?;
    Ok(())
}
