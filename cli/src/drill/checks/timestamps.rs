//! The checks that send a correct signature over a timestamp that is not the current time.

use std::time::Duration;

use hookproof_proto::{
    signing::{DEFAULT_TOLERANCE, SdkQuirk},
    time,
};

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    file::Drill,
    forgery::{expect_rejection, format_pass_message, run_forgery_check, tolerate_sdk_quirk},
    request::Request,
    test_run::TestRun,
};

pub const STALE_TIMESTAMP: Check<'static> = Check {
    name: "stale-timestamp",
    stage: Stage::Concurrent,
    advice: "reject a signed timestamp outside the tolerance; if yours is wider, set \
        signing.tolerance",
    procedure: Procedure::BuiltIn(|context| Box::pin(check_stale_timestamp(context))),
};

pub const FUTURE_TIMESTAMP: Check<'static> = Check {
    name: "future-timestamp",
    stage: Stage::Concurrent,
    advice: "compare the absolute difference between the timestamp and now with the tolerance",
    procedure: Procedure::BuiltIn(|context| Box::pin(check_future_timestamp(context))),
};

pub const BAD_TIMESTAMP: Check<'static> = Check {
    name: "bad-timestamp",
    stage: Stage::Concurrent,
    advice: "parse the timestamp as an integer and reject anything else; `age > limit` is \
        false for NaN",
    procedure: Procedure::BuiltIn(|context| Box::pin(check_bad_timestamp(context))),
};

pub const CLOCK_SKEW: Check<'static> = Check {
    name: "clock-skew",
    stage: Stage::Concurrent,
    advice: "accept a timestamp within the tolerance in both directions, because the provider's \
        clock differs from yours; if your tolerance is narrower, set signing.tolerance",
    procedure: Procedure::BuiltIn(|context| Box::pin(check_clock_skew(context))),
};

/// The skew if the file states no tolerance. The receiver's may be narrower than its provider's.
const MAX_DEFAULT_SKEW: Duration = Duration::from_secs(20);
/// The minimum distance of a timestamp beyond the tolerance, which allows for clock skew.
const MIN_MARGIN: Duration = Duration::from_secs(30);

enum Direction {
    Past,
    Future,
}

async fn check_stale_timestamp(context: &CheckContext<'_>) -> CheckResult {
    check_timestamp_offset(context, Direction::Past)
        .await
        .map_err(|error| tolerate_sdk_quirk(context, SdkQuirk::IgnoresTimestamp, error))
}

async fn check_future_timestamp(context: &CheckContext<'_>) -> CheckResult {
    check_timestamp_offset(context, Direction::Future)
        .await
        .map_err(|error| tolerate_sdk_quirk(context, SdkQuirk::AcceptsFutureTimestamp, error))
        .map_err(|error| tolerate_sdk_quirk(context, SdkQuirk::IgnoresTimestamp, error))
}

async fn check_clock_skew(context: &CheckContext<'_>) -> CheckResult {
    let drill = context.drill;
    require_signed_timestamp(drill)?;
    // The rest of the tolerance allows for latency, and for the real skew of the receiver's clock.
    let mut skew = Duration::from_secs(drill.signer.get_tolerance().as_secs() / 3);
    if drill.signing.tolerance.is_none() {
        skew = skew.min(MAX_DEFAULT_SKEW);
    }
    if skew.is_zero() {
        return Err(CheckError::new_skip("needs a signing.tolerance of at least 3s"));
    }
    let test_direction = async |test_run: &TestRun<'_>, direction: Direction| {
        let event_index = test_run.session.get_primary_event_index();
        let genuine = test_run.advance_to_event(event_index).await?;
        let request = shift_timestamp(&genuine, &direction, skew);
        test_run.apply_request(event_index, &request).await.map(drop)
    };
    context.run_tests([Direction::Past, Direction::Future], test_direction).await?;
    Ok(format!("accepted requests signed {0} ago and {0} ahead", time::format(skew)))
}

fn describe_offset(direction: &Direction, distance: Duration) -> String {
    match direction {
        Direction::Past => format!("signed {} ago", time::format(distance)),
        Direction::Future => format!("signed {} ahead", time::format(distance)),
    }
}

fn shift_timestamp(request: &Request, direction: &Direction, distance: Duration) -> Request {
    let seconds = match direction {
        Direction::Past => -(distance.as_secs() as i64),
        Direction::Future => distance.as_secs() as i64,
    };
    request.with_mutation(describe_offset(direction, distance), |shot| {
        shot.timestamp_offset = Some(prost_types::Duration { seconds, nanos: 0 });
    })
}

async fn check_timestamp_offset(context: &CheckContext<'_>, direction: Direction) -> CheckResult {
    require_signed_timestamp(context.drill)?;
    let distance = compute_distance(context.drill);
    let description = describe_offset(&direction, distance);
    let build_forgeries = |genuine: &Request| vec![shift_timestamp(genuine, &direction, distance)];
    run_forgery_check(context, &format!("a request {description}"), build_forgeries).await
}

/// Returns a distance from now that is well outside the receiver's tolerance.
fn compute_distance(drill: &Drill) -> Duration {
    // A receiver with the common default must not fail because its provider's default is stricter.
    let tolerance = match drill.signing.tolerance {
        Some(_) => drill.signer.get_tolerance(),
        None => DEFAULT_TOLERANCE,
    };
    (tolerance + tolerance.max(MIN_MARGIN)).min(time::MAX_DURATION)
}

async fn check_bad_timestamp(context: &CheckContext<'_>) -> CheckResult {
    require_signed_timestamp(context.drill)?;
    context
        .run_tests(["not-a-number", "NaN"], test_non_numeric_timestamp)
        .await
        .map_err(|error| tolerate_sdk_quirk(context, SdkQuirk::IgnoresTimestamp, error))?;
    Ok(format_pass_message(context, "rejected signed timestamps that are not numbers"))
}

async fn test_non_numeric_timestamp(
    test_run: &TestRun<'_>,
    timestamp: &str,
) -> Result<(), CheckError> {
    let build_forgeries = |genuine: &Request| {
        let description = format!("signed with the timestamp {timestamp:?}");
        Ok(vec![genuine.with_mutation(description, |shot| shot.timestamp = Some(timestamp.into()))])
    };
    match expect_rejection(test_run, build_forgeries).await {
        // An SDK with this quirk signs the timestamp as it parsed it, so only "NaN" passes.
        Err(error) if timestamp == "NaN" => {
            Err(tolerate_sdk_quirk(test_run.context, SdkQuirk::AcceptsNonNumericTimestamp, error))
        }
        result => result,
    }
}

fn require_signed_timestamp(drill: &Drill) -> Result<(), CheckError> {
    let scheme = &drill.signer.scheme;
    if !scheme.signs_timestamp() {
        return Err(CheckError::new_skip(format!("the {} scheme signs no timestamp", scheme.name)));
    }
    Ok(())
}
