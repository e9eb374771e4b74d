//! Attributes the findings of several checks to the one check that names their common cause.

use hookproof_proto::v1::Failure;

use super::error::Finding;

const FORGERY_CHECKS: &[&str] = &[
    "tampered-body",
    "wrong-secret",
    "missing-signature",
    "malformed-signature",
    "stale-timestamp",
    "future-timestamp",
    "bad-timestamp",
    "rotation",
];
/// The checks that send a second copy of an event.
const REPEAT_CHECKS: &[&str] =
    &["lost-response", "unsigned-id", "same-change", "crash-recovery", "late-redelivery"];
/// The checks whose requests most often raise an uncaught exception, likeliest first.
const CRASH_SUSPECTS: &[&str] = &[
    "malformed-signature",
    "malformed-json",
    "missing-signature",
    "bad-timestamp",
    "special-characters",
    "unknown-event-type",
    "large-body",
];

/// A check that failed or warned.
pub struct Symptom<'a> {
    pub check_name: &'a str,
    pub finding: &'a Finding,
    pub is_failure: bool,
}

/// Returns the name of the failed check that reports the defect behind `symptom`, if that is
/// another one. `is_body_signed` is whether the scheme lets `tampered-body` run.
pub fn find_cause<'a>(
    symptom: &Symptom<'_>,
    symptoms: &[Symptom<'a>],
    is_body_signed: bool,
) -> Option<&'a str> {
    let name = symptom.check_name;
    if is_receiver_down(symptom.finding) {
        return find_crash_cause(symptoms).filter(|cause| *cause != name);
    }
    // A different status is evidence of a different cause.
    let status = normalize_status(symptom.finding);
    let find_failure = |cause: &str| {
        let mut failures = symptoms.iter().filter(|other| other.is_failure);
        failures
            .find(|other| other.check_name == cause && normalize_status(other.finding) == status)
            .map(|other| other.check_name)
    };
    let find_forgery_cause = || {
        let secret = find_failure("wrong-secret")?;
        if !is_body_signed {
            return Some(secret);
        }
        // Only both together show that the signature protects nothing. After a 4xx the
        // verification itself works, and the defect is that anyone's request has an effect.
        let body = find_failure("tampered-body")?;
        Some(if (400..500).contains(&status) { secret } else { body })
    };
    let has_duplicate = || symptom.finding.steps.iter().any(|step| step.contains(" again"));
    let cause = match name {
        "future-timestamp" | "bad-timestamp" => {
            find_forgery_cause().or_else(|| find_failure("stale-timestamp"))?
        }
        _ if FORGERY_CHECKS.contains(&name) => find_forgery_cause()?,
        // It also overlaps consecutive events.
        "concurrent-duplicate" => find_failure("duplicate").or_else(|| find_failure("ordering"))?,
        _ if REPEAT_CHECKS.contains(&name) => find_failure("duplicate")?,
        "ordering" | "retry-after-failure" if has_duplicate() => find_failure("duplicate")?,
        "late-completion" | "same-second" => find_failure("ordering")?,
        "special-characters" | "large-body" => find_failure("raw-bytes")?,
        _ => return None,
    };
    // `ordering` may itself follow from `duplicate`, and then explains nothing.
    let cause_symptom = symptoms.iter().find(|other| other.check_name == cause)?;
    (cause != name && find_cause(cause_symptom, symptoms, is_body_signed).is_none())
        .then_some(cause)
}

/// Selects the one check that reports an outage, of those that it interrupted. The cause is not
/// known, so this is only the likeliest.
pub fn find_crash_cause<'a>(symptoms: &[Symptom<'a>]) -> Option<&'a str> {
    let rank_suspect = |symptom: &&Symptom<'_>| {
        let has_no_response = symptom.finding.problem.contains("no response");
        let rank = CRASH_SUSPECTS.iter().position(|name| *name == symptom.check_name);
        (!has_no_response, rank.unwrap_or(usize::MAX))
    };
    let suspects =
        symptoms.iter().filter(|symptom| symptom.is_failure && is_receiver_down(symptom.finding));
    suspects.min_by_key(rank_suspect).map(|symptom| symptom.check_name)
}

/// Whether `finding` results from an outage that another check may have caused.
pub fn is_receiver_down(finding: &Finding) -> bool {
    !finding.has_caused_exit
        && finding.last_reply.as_ref().is_some_and(|reply| reply.failure() == Failure::Connect)
}

fn normalize_status(finding: &Finding) -> u32 {
    match finding.get_last_status() {
        200..300 => 200,
        status => status,
    }
}

#[cfg(test)]
mod tests {
    use hookproof_proto::v1;

    use super::*;

    /// Returns the checks of `failures` that follow from no other. Status 0 is no connection.
    fn list_root_causes(failures: &[(&'static str, u32)]) -> Vec<&'static str> {
        let build_finding = |&(_, status): &(&str, u32)| {
            let failure = if status == 0 { Failure::Connect } else { Failure::Unspecified };
            let reply = v1::Reply { status, failure: failure.into(), ..Default::default() };
            Finding { last_reply: Some(reply), ..Default::default() }
        };
        let findings: Vec<_> = failures.iter().map(build_finding).collect();
        let symptoms: Vec<_> = (failures.iter().zip(&findings))
            .map(|(&(check_name, _), finding)| Symptom { check_name, finding, is_failure: true })
            .collect();
        (failures.iter().zip(&symptoms))
            .filter(|(_, symptom)| find_cause(symptom, &symptoms, true).is_none())
            .map(|((name, _), _)| *name)
            .collect()
    }

    #[test]
    fn only_findings_with_the_status_of_their_cause_follow_from_it() {
        let failures = [
            ("tampered-body", 200),
            ("wrong-secret", 204),
            ("rotation", 200),
            ("malformed-signature", 500),
            ("raw-bytes", 401),
            ("special-characters", 401),
            ("large-body", 413),
        ];
        let expected = ["tampered-body", "malformed-signature", "raw-bytes", "large-body"];
        assert_eq!(list_root_causes(&failures), expected);
    }

    #[test]
    fn a_receiver_that_exits_has_one_cause() {
        let failures = [("duplicate", 0), ("malformed-json", 0), ("ordering", 200)];
        assert_eq!(list_root_causes(&failures), ["malformed-json", "ordering"]);
    }
}
