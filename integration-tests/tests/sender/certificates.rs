//! Servers whose own certificate is in the CA file.

use std::fs;

use hookproof_integration_tests::{Certificate, Process, Receiver, build_response, sender::*};
use hookproof_proto::v1::{self, Failure};
use hookproof_runtime::Dial;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, date_time_ymd,
};

use crate::responses::collect_replies;

/// Generates a certificate as `openssl req -x509` does, and then applies `customize`.
fn generate_certificate(
    common_name: &str,
    alternative_names: &[&str],
    customize: fn(&mut CertificateParams),
) -> Certificate {
    let names: Vec<_> = alternative_names.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(names).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, common_name);
    customize(&mut params);
    Certificate::generate_self_signed(&params)
}

#[tokio::test]
async fn certificate_in_the_ca_file_is_trusted_only_for_its_host_period_and_purpose() {
    let generate_valid = |customize| generate_certificate("a", &["127.0.0.1"], customize);
    let trusted_cases = [
        ("alternative name", generate_valid(|_| {}), true),
        ("common name", generate_certificate("127.0.0.1", &[], |_| {}), true),
        ("leaf without its issuer", Certificate::generate_for_loopback(), true),
        ("other common name", generate_certificate("shop.test", &[], |_| {}), false),
        ("other alternative name", generate_certificate("127.0.0.1", &["a.test"], |_| {}), false),
        ("expired", generate_valid(|params| params.not_after = date_time_ymd(2001, 1, 1)), false),
        ("future", generate_valid(|params| params.not_before = date_time_ymd(3000, 1, 1)), false),
        (
            "client certificate",
            generate_valid(|params| {
                params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
            }),
            false,
        ),
    ];
    let ca_file = tempfile::NamedTempFile::new().unwrap();
    let pems = trusted_cases.iter().map(|(_, certificate, _)| fs::read(&certificate.cert).unwrap());
    fs::write(&ca_file, pems.collect::<Vec<_>>().concat()).unwrap();
    let sender = SenderFixture::with_flags(&["--ca-file", ca_file.path().to_str().unwrap()]).await;

    let untrusted_case = ("not in the file", generate_valid(|_| {}), false);
    for (name, certificate, is_accepted) in trusted_cases.into_iter().chain([untrusted_case]) {
        let receiver =
            Receiver::with_certificate(Some(&certificate), |_| async { build_response(200) });
        let expected = if is_accepted { (200, Failure::Unspecified) } else { (0, Failure::Tls) };
        for reply in collect_replies(&sender, &receiver.url, "{}".into()).await {
            assert_eq!((reply.status, reply.failure()), expected, "{name}: {}", reply.detail);
        }
    }
}

#[tokio::test]
async fn client_trusts_the_self_signed_certificate_of_a_daemon() {
    let [own, other] = [(); 2].map(|()| generate_certificate("127.0.0.1", &[], |_| {}));
    let storage = Storage::new_sled();
    let mut command = storage.build_command();
    command.arg("--tls-cert").arg(&own.cert).arg("--tls-key").arg(&own.key);
    let process = Process::start(&mut command).await;
    for (certificate, is_accepted) in [(&own, true), (&other, false)] {
        let dial = Dial {
            ca_file: Some(certificate.ca.clone()),
            ..Dial::plain(process.get_address("grpc"))
        };
        let mut client = dial.connect().unwrap().sender();
        let result = client.list_deliveries(v1::ListDeliveriesRequest::default()).await;
        assert_eq!(result.is_ok(), is_accepted, "{result:?}");
    }
}

#[tokio::test]
async fn issued_certificate_with_only_a_common_name_is_trusted_for_that_host() {
    let directory = tempfile::tempdir().unwrap();
    let script = "
        new_key='-nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1'
        openssl req -x509 $new_key -subj /CN=root -keyout root.key -out root.crt
        openssl req -x509 $new_key -subj /CN=root -keyout other.key -out other.crt
        echo extendedKeyUsage=serverAuth > extensions
        issue_certificate() {
            openssl req -new $new_key -subj /CN=$2 -keyout $1.key | openssl x509 -req \
                -CA $3.crt -CAkey $3.key -CAcreateserial -extfile extensions -out $1.crt
        }
        issue_certificate valid 127.0.0.1 root
        issue_certificate other-host shop.test root
        issue_certificate other-issuer 127.0.0.1 other";
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-ec", script]).current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let ca_file = directory.path().join("root.crt");
    let sender = SenderFixture::with_flags(&["--ca-file", ca_file.to_str().unwrap()]).await;
    for (name, expected) in [
        ("valid", (200, Failure::Unspecified)),
        ("other-host", (0, Failure::Tls)),
        ("other-issuer", (0, Failure::Tls)),
    ] {
        let mut certificate = Certificate::generate_for_loopback();
        certificate.cert = directory.path().join(format!("{name}.crt"));
        certificate.key = directory.path().join(format!("{name}.key"));
        let receiver =
            Receiver::with_certificate(Some(&certificate), |_| async { build_response(200) });
        for reply in collect_replies(&sender, &receiver.url, "{}".into()).await {
            assert_eq!((reply.status, reply.failure()), expected, "{name}: {}", reply.detail);
        }
    }
}
