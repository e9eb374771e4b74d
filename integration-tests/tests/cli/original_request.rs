//! A request is forwarded, resent and exported as it arrived.

use hookproof_integration_tests::{shell::Shell, with_timeout};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

const BODY: &str = "\r\n\r\nbody";

fn build_request(path: &str, host: &str) -> Vec<u8> {
    let start =
        format!("PUT {path}/a%2Fb/?project=7&q='x' HTTP/1.0\r\nX-Event-ID: 1\r\nHOST: {host}\r\n");
    let headers = b"TAG: caf\xe9\r\nContent-Length: 4\r\ntag: 2";
    [start.as_bytes(), headers, BODY.as_bytes()].concat()
}

async fn read_through_body(socket: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    while !bytes.ends_with(BODY.as_bytes()) {
        let byte_count = with_timeout("the body", socket.read_buf(&mut bytes)).await.unwrap();
        assert!(byte_count > 0, "the connection closed after {}", bytes.escape_ascii());
    }
    bytes
}

async fn assert_receives_original_request(listener: &TcpListener) {
    let (mut socket, _) = with_timeout("a connection", listener.accept()).await.unwrap();
    let actual = read_through_body(&mut socket).await.escape_ascii().to_string();
    let expected = build_request("/hook", &listener.local_addr().unwrap().to_string());
    assert_eq!(actual, expected.escape_ascii().to_string().replace("HTTP/1.0", "HTTP/1.1"));
    let response = format!("HTTP/1.1 201 Created\r\nContent-Length: 4{BODY}");
    socket.write_all(response.as_bytes()).await.unwrap();
}

#[tokio::test]
async fn request_is_forwarded_resent_and_exported_unchanged() {
    let shell = Shell::with_daemons().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let receiver_url = format!("http://{}/hook", listener.local_addr().unwrap());
    let create = format!("inbox create --name orders --forward-url {receiver_url}");
    shell.run_line(&format!("{create} 503 200")).await.assert_usage_error("no step forwards");
    let url: reqwest::Url = shell.capture_stdout(&create).await.parse().unwrap();

    let mut socket = TcpStream::connect(url.authority()).await.unwrap();
    socket.write_all(&build_request(url.path(), "example.test")).await.unwrap();
    assert_receives_original_request(&listener).await;
    assert!(read_through_body(&mut socket).await.starts_with(b"HTTP/1.0 201"));

    let resend = format!("inbox resend orders --to {receiver_url}");
    tokio::join!(shell.capture_stdout(&resend), assert_receives_original_request(&listener));

    let har = shell.run_line("inbox export orders --unmasked").await.parse_json();
    let request = &har["log"]["entries"][0]["request"];
    assert_eq!(request["url"], "http://example.test/inbox/orders/a%2Fb/?project=7&q='x'");
    assert_eq!(request["httpVersion"], "HTTP/1.0");
    assert_eq!(request["headers"][0]["name"], "X-Event-ID");
    assert_eq!(request["headers"][2]["value"], "caf\u{e9}");
    assert_eq!(request["headers"][2]["_encoding"], "iso-8859-1");
    assert!(!shell.capture_stdout("inbox export orders").await.contains("caf"));
}
