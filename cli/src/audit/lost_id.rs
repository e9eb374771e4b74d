//! Describes a retry that lost its event id, and chooses the one check that reports it.

use hookproof_proto::{text::quote_text, v1::locator::Place};

use super::{
    check::AuditCheck,
    checks::{payload_stable, signature},
    scenario_result::{ScenarioResult, UncorrelatedRequest},
    violation::{Target, Violation},
};
use crate::config::contract::Contract;

pub struct LostId {
    pub violation: Violation,
    /// Whether the retry lost a header of the contract's signature scheme.
    has_scheme_header: bool,
}

impl LostId {
    /// No check can evaluate retries without an id, so `source` reports the problem if neither
    /// check of a request's content is among `selected_checks`.
    pub fn choose_owner(
        &self,
        source: &'static AuditCheck,
        selected_checks: &[&AuditCheck],
    ) -> &'static AuditCheck {
        let signature = self.has_scheme_header.then_some(&signature::CHECK);
        let mut candidates = signature.into_iter().chain([&payload_stable::CHECK]);
        candidates.find(|check| selected_checks.contains(check)).unwrap_or(source)
    }
}

pub fn find_lost_id(contract: &Contract, result: &ScenarioResult) -> Option<LostId> {
    let UncorrelatedRequest::RetryWithoutId { header_names } =
        result.uncorrelated_request.as_ref()?
    else {
        return None;
    };
    let first_headers = result.attempts.first()?.headers.iter().map(|header| header.name.as_str());
    let lost_headers: Vec<_> =
        first_headers.filter(|name| !header_names.iter().any(|kept| kept == name)).collect();
    let scheme = contract.build_signer().map(|signer| signer.scheme);
    let is_lost = |name: &http::HeaderName| lost_headers.contains(&name.as_str());
    let is_signature_lost = scheme.as_ref().is_some_and(|scheme| is_lost(&scheme.signature_header));
    let has_scheme_header = is_signature_lost
        || scheme.and_then(|scheme| scheme.id_header).as_ref().is_some_and(is_lost);
    let subject = if is_signature_lost { "event id and its signature" } else { "event id" };
    let cause = match contract.get_event_id_location() {
        Place::Header(name) if !lost_headers.contains(&name.as_str()) => {
            format!("its {name} header is empty")
        }
        Place::Header(_) => {
            format!("it lacks {}, which the first attempt had", lost_headers.join(", "))
        }
        Place::Query(name) => format!("its query lacks {}", quote_text(&name)),
        Place::JsonPointer(path) | Place::FormField(path) => {
            format!("its body lacks {}", quote_text(&path))
        }
        Place::Url(_) | Place::BodyHash(_) => "its request was incomplete".into(),
    };
    let violation = Violation {
        message: format!("a retry lost its {subject}: {cause}"),
        expected: format!("every retry has its {subject}"),
        observed: format!("on one retry, {cause}"),
        advice: Some(
            "build every retry with the same code as the first attempt, from the stored event",
        ),
        target: Target::UncorrelatedRequest,
        mark: "no event id",
    };
    Some(LostId { violation, has_scheme_header })
}
