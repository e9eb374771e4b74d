use std::time::Duration;

use bytes::BytesMut;
use hookproof_proto::{headers, v1};
use hookproof_runtime::{
    response_parser::{MAX_HEAD_BYTES, MAX_LINE_BYTES, ParseError},
    tls,
};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::response::{MAX_RECORDED_BODY_BYTES, build_parser, take_reply};

const CHUNKED_HEAD: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

#[derive(Debug, PartialEq)]
struct ParsedResponse {
    reply: v1::Reply,
    /// False if the parser would read more bytes.
    is_finished: bool,
}

/// Feeds `segments` to the parser one at a time. Returns `None` if the head is incomplete.
fn parse_segments<'a>(
    segments: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Option<ParsedResponse>, ParseError> {
    let mut buffer = BytesMut::new();
    let mut parser = build_parser();
    for segment in segments {
        buffer.extend_from_slice(segment);
        parser.parse_bytes(&mut buffer)?;
    }
    let is_finished = parser.is_finished();
    Ok(take_reply(&mut parser).map(|reply| ParsedResponse { reply, is_finished }))
}

fn parse_response(response: &str) -> Result<Option<ParsedResponse>, ParseError> {
    parse_segments([response.as_bytes()])
}

/// Each row has a response, its status, its body, and whether the parser finishes.
fn list_accepted_responses() -> Vec<(String, u32, String, bool)> {
    let large_body = "x".repeat(MAX_RECORDED_BODY_BYTES + 1);
    let recorded_body = &large_body[1..];
    let long_extension = "e".repeat(MAX_LINE_BYTES);
    let many_headers = "a: b\r\n".repeat(100);
    let rows: &[(&str, u32, &str, bool)] = &[
        ("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nabcd", 200, "ab", true),
        ("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", 200, "", true),
        ("HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\nContent-Length: 2\r\n\r\nab", 200, "ab", true),
        ("HTTP/1.1 500 Error\r\nContent-Length: 9\r\n\r\nabc", 500, "abc", false),
        ("HTTP/1.0 401 Unauthorized\r\n\r\nabc", 401, "abc", false),
        ("HTTP/1.1 999\nA: 1\nB: 2\nA: 3\n\nabc", 999, "abc", false),
        ("HTTP/1.1 204 No Content\r\nContent-Length: 3\r\n\r\nabc", 204, "", true),
        ("HTTP/1.1 304 Not Modified\r\n\r\nabc", 304, "", true),
        ("HTTP/1.1 101 Switching Protocols\r\n\r\nabc", 101, "", true),
        (
            "HTTP/1.1 100 A\r\n\r\nHTTP/1.1 103 B\r\nA: 1\r\n\r\nHTTP/1.1 202 C\r\n\r\na",
            202,
            "a",
            false,
        ),
        ("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked, gzip\r\n\r\n1\r\n", 200, "1\r\n", false),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n2\r\nab",
            200,
            "ab",
            false,
        ),
        (
            &format!("{CHUNKED_HEAD}2;a=b\r\nab\r\nA \r\n0123456789\r\n0\r\n\r\n"),
            200,
            "ab0123456789",
            true,
        ),
        (&format!("{CHUNKED_HEAD}1\r\na\r\n0\r\nTrailer: 1\r\n\r\n"), 200, "a", true),
        (&format!("{CHUNKED_HEAD}1\r\na\r\n0\r\n"), 200, "a", false),
        (&format!("{CHUNKED_HEAD}5\r\nabc"), 200, "abc", false),
        (&format!("{CHUNKED_HEAD}1\r\na\r\nz\r\nb\r\n"), 200, "a", true),
        (&format!("{CHUNKED_HEAD}1\r\nab\r\n1\r\nc\r\n"), 200, "a", true),
        (&format!("{CHUNKED_HEAD}1\na\n0\n\n"), 200, "", true),
        (&format!("{CHUNKED_HEAD}1;{long_extension}\r\na\r\n"), 200, "", true),
        (&format!("{CHUNKED_HEAD}ffff\r\n{large_body}"), 200, recorded_body, true),
        (&format!("HTTP/1.1 200 OK\r\n\r\n{large_body}"), 200, recorded_body, true),
        (&format!("HTTP/1.1 204 No Content\r\n{many_headers}\r\n"), 204, "", true),
    ];
    rows.iter()
        .map(|&(response, status, body, is_finished)| {
            (response.into(), status, body.into(), is_finished)
        })
        .collect()
}

/// Each row has a response that violates HTTP, and its recorded headers. Its status is 200 and its
/// body is `ab`.
fn list_irregular_responses() -> Vec<(String, &'static str)> {
    let with_head = |head: &str| format!("{head}\r\n\r\nab");
    let with_header = |header: &str| with_head(&format!("HTTP/1.1 200 OK\r\n{header}"));
    vec![
        (with_head("\r\nHTTP/1.1  200  \x01"), ""),
        (with_head("HTTP/1.1 200OK"), ""),
        (with_head("HTTP/2 200"), ""),
        (with_header("A: 1\x012\x003\r4"), "a=1 2 3 4"),
        (with_header("A : 1"), "a=1"),
        (with_header(" A: 1\r\n 2\r\n\t3\r\nB:\r\n 4"), "a=1 2 3;b=4"),
        (with_header("a b: c\r\nno colon\r\n: 1\r\n\u{e9}: 1\r\nA: 1"), "a=1"),
        (with_header(&format!("A: {}\r\nB: 1", "x".repeat(MAX_HEAD_BYTES / 2))), "b=1"),
        (with_header("Content-Length: +1"), "content-length=+1"),
        (with_header("Content-Length: "), "content-length="),
        (with_header("Content-Length: 1, 0"), "content-length=1, 0"),
        (format!("{}2\r\nab", CHUNKED_HEAD.replace("1.1", "1.0")), "transfer-encoding=chunked"),
    ]
}

fn list_rejected_responses() -> Vec<(String, ParseError)> {
    vec![
        ("SSH-2.0-OpenSSH\r\n".into(), ParseError::InvalidStatusLine),
        ("HTTP/1.1 099 Low\r\n\r\n".into(), ParseError::InvalidStatusLine),
        ("HTTP/1.1 2000 High\r\n\r\n".into(), ParseError::InvalidStatusLine),
        ("HTTP/1.1 OK\r\n\r\n".into(), ParseError::InvalidStatusLine),
        (format!("HTTP/1.1 200 OK\r\na: {}", "b".repeat(MAX_HEAD_BYTES)), ParseError::HeadTooLarge),
    ]
}

fn list_all_responses() -> Vec<String> {
    let accepted = list_accepted_responses().into_iter().map(|(response, ..)| response);
    let irregular = list_irregular_responses().into_iter().map(|(response, _)| response);
    accepted
        .chain(irregular)
        .chain(list_rejected_responses().into_iter().map(|(response, _)| response))
        .collect()
}

#[test]
fn each_framing_gives_the_expected_status_and_body() {
    for (response, status, body, is_finished) in list_accepted_responses() {
        let parsed = parse_response(&response).unwrap().unwrap();
        let actual = (parsed.reply.status, parsed.reply.body, parsed.is_finished);
        assert_eq!(actual, (status, body.into(), is_finished), "{response:.200}");
    }
}

#[test]
fn an_irregular_head_keeps_its_status_and_its_readable_headers() {
    for (response, expected_headers) in list_irregular_responses() {
        let reply = parse_response(&response).unwrap().unwrap().reply;
        let headers: Vec<_> = reply
            .headers
            .iter()
            .map(|header| format!("{}={}", header.name, header.value))
            .collect();
        assert_eq!(
            (reply.status, headers.join(";").as_str(), &reply.body[..]),
            (200, expected_headers, &b"ab"[..]),
            "{response:.200}"
        );
    }
}

#[test]
fn only_a_complete_and_unambiguous_response_allows_reuse() {
    for (response, expected) in [
        ("HTTP/1.1 204 A\n\n", true),
        ("HTTP/1.1 500 A\nContent-Length: 1\n\na", true),
        ("HTTP/1.1 200 A\nTransfer-Encoding: chunked\n\n0\r\n\r\n", true),
        ("HTTP/1.0 204 A\nConnection: Keep-Alive\n\n", true),
        ("HTTP/1.0 204 A\n\n", false),
        ("HTTP/1.1 204 A\nConnection: a, Close\nConnection: keep-alive\n\n", false),
        ("HTTP/1.1 101 A\n\n", false),
        ("HTTP/1.1 200 A\n\n", false),
        ("HTTP/1.1 200 A\nContent-Length: 2\n\na", false),
        ("HTTP/1.1 204 A\nContent-Length: 2\n\n", false),
        ("HTTP/1.1 200 A\nContent-Length: 1\nContent-Length: 0\n\n", false),
        ("HTTP/1.1 200 A\nTransfer-Encoding: chunked\n\nz\r\n", false),
        ("HTTP/1.1 200 A\nContent-Length: 9\nTransfer-Encoding: chunked\n\n0\r\n\r\n", false),
    ] {
        let mut parser = build_parser();
        parser.parse_bytes(&mut response.into()).unwrap();
        assert_eq!(parser.is_connection_reusable(), expected, "{response}");
    }
}

#[test]
fn an_invalid_head_gives_the_expected_error() {
    for (response, expected_error) in list_rejected_responses() {
        assert_eq!(parse_response(&response), Err(expected_error), "{response:.200}");
    }
}

#[test]
fn a_truncated_head_or_an_interim_response_alone_is_incomplete() {
    let response = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nA: 1\r\n\r\n";
    for length in 0..response.len() {
        assert_eq!(parse_response(&response[..length]), Ok(None), "{length}");
    }
}

#[tokio::test]
async fn the_parser_agrees_with_hyper_on_the_responses_that_hyper_accepts() {
    let client = tls::configure_http_client(tls::build_rootless_config()).build().unwrap();
    for (response, ..) in list_accepted_responses() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let actual = parse_response(&response).unwrap().unwrap().reply;
        let response_bytes = response.clone().into_bytes();
        tokio::spawn(async move {
            let (mut socket, _) = listener.accept().await?;
            socket.read_u8().await?;
            socket.write_all(&response_bytes).await?;
            socket.shutdown().await?;
            // Closing with unread bytes would reset the connection.
            socket.read_to_end(&mut Vec::new()).await
        });
        let mut expected = client.get(url).timeout(Duration::from_mins(1)).send().await.unwrap();
        let mut expected_body = Vec::new();
        while let Ok(Some(chunk)) = expected.chunk().await {
            expected_body.extend_from_slice(&chunk);
        }
        expected_body.truncate(MAX_RECORDED_BODY_BYTES);
        let mut actual_headers = headers::from_proto(&actual.headers);
        if actual_headers.contains_key("transfer-encoding") {
            // hyper hides a Content-Length that Transfer-Encoding overrides.
            actual_headers.remove("content-length");
        }
        assert_eq!(
            (actual.status, &actual_headers, &actual.body[..]),
            (expected.status().as_u16().into(), expected.headers(), &expected_body[..]),
            "{response:.200}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Default::default() })]

    #[test]
    fn the_result_is_independent_of_how_the_bytes_are_split(
        response_index: Index,
        corruption: Option<(Index, u8)>,
        split_indexes in vec(any::<Index>(), 1..20),
    ) {
        let mut response = response_index.get(&list_all_responses()).clone().into_bytes();
        if let Some((index, byte)) = corruption {
            *index.get_mut(&mut response) = byte;
        }
        let mut offsets = vec![0, response.len()];
        offsets.extend(split_indexes.iter().map(|index| index.index(response.len())));
        offsets.sort_unstable();
        let segments = offsets.array_windows().map(|&[start, end]| &response[start..end]);
        prop_assert_eq!(parse_segments(segments), parse_segments([&response[..]]));
    }
}
