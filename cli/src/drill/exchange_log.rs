//! Records every request of a check as it was sent, with its response.

use hookproof_proto::{limits::KIB, masking::MASK, v1};
use hookproof_runtime::virtual_time::get_wall_time;

use super::{request::Request, response::Response};
use crate::report::{Exchange, RecordedMessage, Sequence};

/// `v1::Reply` has at most this prefix of a body.
const MAX_REPLY_BODY_BYTES: usize = 4 * KIB;

#[derive(Default)]
pub struct ExchangeLog(Vec<LogEntry>);

struct LogEntry {
    /// The object of the request. Objects that share a step log have the id of the first.
    sequence_id: String,
    exchange: Exchange,
    reply: v1::Reply,
}

impl ExchangeLog {
    /// `encoded` is empty if `request` could not be sent. Returns the index of the new entry.
    pub fn add_exchange(
        &mut self,
        sequence_id: &str,
        request: &Request,
        encoded: &[u8],
        response: &Response,
    ) -> usize {
        let reply = response.reply.clone();
        let (method, target, message) = parse_request(encoded).unwrap_or_else(|| {
            ("(not sent)".into(), String::new(), RecordedMessage::new(Vec::new(), b"", Some(0)))
        });
        let exchange = Exchange {
            label: request.label.clone(),
            mark: None,
            time: get_wall_time() - response.duration,
            duration: Some(response.duration),
            method,
            target,
            request: message,
            status: reply.status,
            response_summary: response.to_string(),
            response: RecordedMessage::new(
                reply.headers.clone(),
                &reply.body,
                get_body_size(&reply),
            ),
            observation: reply.detail.clone(),
        };
        self.0.push(LogEntry { sequence_id: sequence_id.into(), exchange, reply });
        self.0.len() - 1
    }

    pub fn get_reply(&self, index: usize) -> &v1::Reply {
        &self.0[index].reply
    }

    pub fn get_last_reply(&self) -> Option<&v1::Reply> {
        self.0.last().map(|entry| &entry.reply)
    }

    /// Replaces what was observed after the response at `index`.
    pub fn set_observation(&mut self, index: usize, observation: String) {
        let LogEntry { exchange, reply, .. } = &mut self.0[index];
        exchange.observation = format!("{}\n{observation}", reply.detail).trim_start().into();
    }

    /// Returns the index of the first request that was sent and then lost its connection.
    pub fn find_lost_request(&self) -> Option<usize> {
        self.0.iter().position(|entry| {
            let failure = entry.reply.failure();
            entry.reply.status == 0
                && !matches!(failure, v1::Failure::Unspecified | v1::Failure::Connect)
        })
    }

    /// Lists each id once, in the order of its first response.
    pub fn list_sequence_ids(&self) -> Vec<&str> {
        let mut ids = Vec::new();
        for entry in &self.0 {
            if !ids.contains(&entry.sequence_id.as_str()) {
                ids.push(entry.sequence_id.as_str());
            }
        }
        ids
    }

    /// Collects the requests of `sequence_id`. `find_mark` receives the index of each.
    pub fn build_sequence(
        &self,
        sequence_id: &str,
        find_mark: impl Fn(usize) -> Option<String>,
    ) -> Sequence {
        let entries =
            self.0.iter().enumerate().filter(|(_, entry)| entry.sequence_id == sequence_id);
        let mut exchanges: Vec<_> = entries
            .map(|(index, entry)| Exchange { mark: find_mark(index), ..entry.exchange.clone() })
            .collect();
        // The log is in the order of the responses, where a paused request follows later ones.
        exchanges.sort_by_key(|exchange| exchange.time);
        Sequence {
            subject: "object",
            id: sequence_id.into(),
            exchanges,
            is_reproduction: true,
            ..Sequence::default()
        }
    }
}

/// Returns the method, the target, and the headers and body. The path is masked, because many
/// receivers have a token in it.
fn parse_request(encoded: &[u8]) -> Option<(String, String, RecordedMessage)> {
    let head_size = memchr::memmem::find(encoded, b"\r\n\r\n")? + 4;
    let (head, body) = encoded.split_at(head_size);
    let mut fields = vec![httparse::EMPTY_HEADER; memchr::memchr_iter(b'\n', head).count()];
    let mut request = httparse::Request::new(&mut fields);
    request.parse(head).ok()?;
    let target = request.path?;
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let target = if path == "/" { target.into() } else { format!("/{MASK}{query}") };
    let headers = request
        .headers
        .iter()
        .map(|field| v1::Header::from_original(field.name.as_bytes(), field.value));
    let message = RecordedMessage::new(headers.collect(), body, Some(body.len() as u64));
    Some((request.method?.into(), target, message))
}

/// Returns `None` if `reply` may have only a prefix of a body without a Content-Length.
fn get_body_size(reply: &v1::Reply) -> Option<u64> {
    let recorded_size = reply.body.len() as u64;
    let header = reply.headers.iter().find(|header| header.name == "content-length");
    let declared_size = header.and_then(|header| header.value.parse().ok());
    let is_below_limit = reply.body.len() < MAX_REPLY_BODY_BYTES;
    declared_size.filter(|size| *size >= recorded_size).or(is_below_limit.then_some(recorded_size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsed_request_has_its_header_case_and_exact_body_but_no_path() {
        let encoded = b"PUT /hooks/token?a=1 HTTP/1.1\r\nStripe-Signature: t=1\r\n\r\n\xff\r\n\r\n";
        let (method, target, message) = parse_request(encoded).unwrap();
        assert_eq!((&*method, &*target), ("PUT", "/***?a=1"));
        assert_eq!(
            (message.headers[0].get_original_name(), &*message.headers[0].value),
            ("Stripe-Signature", "t=1")
        );
        assert_eq!((&message.body[..], message.body_size), (&b"\xff\r\n\r\n"[..], Some(5)));
        assert!(parse_request(b"").is_none());
    }
}
