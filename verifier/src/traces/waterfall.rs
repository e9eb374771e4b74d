//! Orders a trace's spans as a waterfall: depth first, with siblings by start time.

use foldhash::{HashMap, HashSet};
use hookproof_proto::{limits::MAX_RESPONSE_BYTES, v1};
use prost::Message;

use super::ids::{ID_ATTRIBUTES, TraceId};

/// The encoded size of a span's tag and length prefix.
const SPAN_FRAMING_BYTES: usize = 4;

/// How a span relates to the requested delivery or event.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ownership {
    /// Neither the span nor an ancestor has the id attribute.
    Shared,
    Requested,
    Other,
}

/// Orders each span before its children, and sets its `depth`. If `id` is a delivery or event id,
/// omits the spans of other deliveries in the same trace.
pub fn order_spans(mut spans: Vec<v1::Span>, id: &str) -> Vec<v1::Span> {
    // An exporter can send a span again, and its latest copy takes precedence.
    spans.reverse();
    let mut span_ids = HashSet::default();
    spans.retain(|span| span_ids.insert(span.span_id.clone()));
    spans.sort_by_key(|span| span.start_time.map(|time| (time.seconds, time.nanos)));
    let id_attribute = ID_ATTRIBUTES.into_iter().find(|name| {
        spans.iter().any(|span| span.attributes.get(*name).is_some_and(|value| value == id))
    });

    let mut children_by_parent: HashMap<String, Vec<usize>> = HashMap::default();
    for (index, span) in spans.iter().enumerate().rev() {
        children_by_parent.entry(span.parent_span_id.clone()).or_default().push(index);
    }
    // Roots are visited first. A span that no root reaches is in a cycle, and becomes a root.
    let mut root_candidates: Vec<_> = (0..spans.len()).collect();
    root_candidates.sort_by_key(|index| span_ids.contains(&spans[*index].parent_span_id));
    let mut stack: Vec<_> =
        root_candidates.into_iter().rev().map(|index| (index, 0, Ownership::Shared)).collect();
    let mut unvisited: Vec<_> = spans.into_iter().map(Some).collect();
    let mut ordered = Vec::new();
    while let Some((index, depth, inherited)) = stack.pop() {
        let Some(span) = unvisited[index].take() else { continue };
        let ownership = match id_attribute.and_then(|name| span.attributes.get(name)) {
            // A descendant can have another id, because an inbox can locate the id elsewhere.
            _ if inherited == Ownership::Requested => inherited,
            Some(value) if value == id => Ownership::Requested,
            Some(_) => Ownership::Other,
            None => inherited,
        };
        let children = children_by_parent.remove(&span.span_id).unwrap_or_default();
        stack.extend(children.into_iter().map(|child| (child, depth + 1, ownership)));
        if ownership != Ownership::Other {
            ordered.push(v1::Span { depth, ..span });
        }
    }
    ordered
}

/// Returns the `required_names` that no span matches. A span matches at most one name, by `name`
/// or by `service:name`.
pub fn list_missing_names(spans: &[v1::Span], required_names: &[String]) -> Vec<String> {
    let mut missing_names = required_names.to_vec();
    for span in spans {
        let qualified_name = format!("{}:{}", span.service, span.name);
        let find_index = |name: &String| missing_names.iter().position(|missing| missing == name);
        if let Some(index) = find_index(&qualified_name).or_else(|| find_index(&span.name)) {
            missing_names.remove(index);
        }
    }
    missing_names
}

/// Omits the spans that would exceed `MAX_RESPONSE_BYTES`.
pub fn build_response(
    trace_id: TraceId,
    mut spans: Vec<v1::Span>,
    other_trace_ids: impl Iterator<Item = TraceId>,
) -> v1::GetTraceResponse {
    let span_count = spans.len();
    let mut total_bytes = 0;
    spans.retain(|span| {
        total_bytes += span.encoded_len() + SPAN_FRAMING_BYTES;
        total_bytes <= MAX_RESPONSE_BYTES
    });
    v1::GetTraceResponse {
        trace_id: trace_id.to_string(),
        omitted_spans: (span_count - spans.len()) as u32,
        spans,
        other_trace_ids: other_trace_ids.map(|trace_id| trace_id.to_string()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is "span_id parent_span_id event_id", with "-" for none. Returns each ordered
    /// span's id followed by its depth.
    fn format_order(rows: &[&str], id: &str) -> String {
        let build_span = |(seconds, row): (i64, &&str)| {
            let columns: Vec<_> = row.split(' ').collect();
            let mut span = v1::Span {
                span_id: columns[0].into(),
                parent_span_id: columns[1].into(),
                start_time: Some(prost_types::Timestamp { seconds, nanos: 0 }),
                ..Default::default()
            };
            if columns[2] != "-" {
                span.attributes.insert("hookproof.event.id".into(), columns[2].into());
            }
            span
        };
        let spans = order_spans((0..).zip(rows).map(build_span).collect(), id);
        spans.iter().map(|span| format!("{}{}", span.span_id, span.depth)).collect()
    }

    #[test]
    fn children_follow_their_parents_and_each_span_appears_once() {
        assert_eq!(format_order(&["c b -", "a - -", "b a -", "d a -", "d a -"], ""), "a0b1c2d1");
        assert_eq!(format_order(&["x y -", "y x -", "s s -", "o missing -"], ""), "o0x0y1s0");
    }

    #[test]
    fn event_id_omits_the_other_events_of_its_trace() {
        let rows = ["r - -", "a r one", "b r two", "c a renamed", "d b -"];
        assert_eq!(format_order(&rows, "one"), "r0a1c2");
        assert_eq!(format_order(&rows, "a trace id"), "r0a1c2b1d2");
    }
}
