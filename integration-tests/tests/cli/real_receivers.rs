//! Commands against receivers with irregular responses, certificates or clocks.

use std::time::{Duration, SystemTime};

use hookproof_integration_tests::{
    Certificate, Receiver, build_response,
    sender::{build_policy, build_request},
    shell::Shell,
    start_raw_receiver,
};
use hookproof_proto::v1;
use hookproof_runtime::Dial;
use httpdate::fmt_http_date;
use rcgen::{BasicConstraints, CertificateParams, IsCa};
use tokio::io::AsyncWriteExt;

#[tokio::test]
async fn drill_accepts_a_self_signed_certificate_and_irregular_headers() {
    let mut params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let certificate = Certificate::generate_self_signed(&params);
    let https_receiver =
        Receiver::with_certificate(Some(&certificate), |_| async { build_response(204) });
    let irregular_url = start_raw_receiver(|mut socket, _| async move {
        let cookies = "Set-Cookie : a=\x01\r\n b\r\n".repeat(120);
        socket.write_all(format!("HTTP/1.1 200 OK\r\n{cookies}\r\n").as_bytes()).await
    });
    let shell = Shell::new();
    for url in [https_receiver.url.clone(), irregular_url.await] {
        let drill = format!(
            "url = '{url}'\nca_file = {:?}\nack_deadline = '1m'\n\
             [signing]\nscheme = 'stripe'\nsecrets = ['example']\n\
             [[events]]\nbody = '{{\"id\":\"{{{{event_id}}}}\"}}'",
            certificate.ca
        );
        shell.write_file("drill.toml", drill);
        shell.capture_stdout("drill drill.toml --only accepts-valid").await;
    }
}

#[tokio::test]
async fn verify_passes_a_sender_that_counts_retry_after_from_the_date_header() {
    let shell = Shell::with_daemons().await;
    let connect = |name| Dial::plain(shell.get_daemon_address(name)).connect().unwrap();
    let (mut sender, mut verifier) = (connect("sender").sender(), connect("verifier").verifier());
    let now = SystemTime::now();
    for date in [now - Duration::from_hours(24), now + Duration::from_hours(24)] {
        let retry_after = fmt_http_date(date + Duration::from_secs(500));
        let headers = [("date".into(), fmt_http_date(date)), ("retry-after".into(), retry_after)];
        let script = vec![
            v1::Step { status: 429, headers: headers.into(), ..Default::default() },
            v1::Step::default(),
        ];
        let create = verifier.create_inbox(v1::CreateInboxRequest { script, ..Default::default() });
        let inbox = create.await.unwrap().into_inner();
        let policy = v1::RetryPolicy { time_scale: Some(1000.0), ..build_policy(1, 2) };
        let enqueued =
            sender.enqueue(build_request(&inbox.url, policy)).await.unwrap().into_inner();
        let request = v1::VerifyRequest {
            inbox: inbox.name,
            event_id: enqueued.event_id,
            ..Default::default()
        };
        let verdict = verifier.verify(request).await.unwrap().into_inner();
        assert!(verdict.passed, "{}", verdict.report);
    }
}

#[tokio::test]
async fn html_report_marks_a_truncated_response_body() {
    let shell = Shell::new();
    for (header, expected) in [
        ("Content-Length: 5000", "The first 1024 of 5000 bytes"),
        ("A: 1", "a body of unknown size"),
    ] {
        let url = start_raw_receiver(move |mut socket, _| async move {
            let response = format!("HTTP/1.1 200 OK\r\n{header}\r\n\r\n{}", "x".repeat(5000));
            socket.write_all(response.as_bytes()).await
        })
        .await;
        let drill = format!(
            "url = '{url}'\nack_deadline = '1m'\n[signing]\nscheme = 'stripe'\n\
             secrets = ['example']\n[[events]]\nbody = '{{\"id\":\"{{{{event_id}}}}\"}}'"
        );
        shell.write_file("drill.toml", drill);
        shell.capture_stdout("drill drill.toml --only accepts-valid --html report.html").await;
        assert!(shell.read_file("report.html").contains(expected), "{header}");
    }
}

#[tokio::test]
async fn resend_marks_a_truncated_response_body() {
    let shell = Shell::with_daemons().await;
    let inbox_url = shell.capture_stdout("inbox create --name orders").await;
    shell.capture_stdout(&format!("send {inbox_url} -d 1 --wait")).await;
    for (content_length, is_complete) in [(2, true), (3, false)] {
        let url = start_raw_receiver(move |mut socket, _| async move {
            let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {content_length}\r\n\r\nab");
            socket.write_all(response.as_bytes()).await
        });
        let resend = format!("inbox resend orders --to {}", url.await);
        assert_eq!(shell.capture_stdout(&resend).await.contains("truncated"), !is_complete);
        let json = shell.run_line(&format!("{resend} --format json")).await.parse_json();
        assert_eq!(json["body_complete"], is_complete);
    }
}
