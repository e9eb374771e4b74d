//! Connection strings, variables and files have the meaning that they have in libpq.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command, sync::Arc};

use hookproof_integration_tests::{
    Certificate, Process,
    postgres::{PostgresServer, execute_sql, get_program_path},
    sender::Storage,
};
use hookproof_runtime::tls::load_acceptor;
use tempfile::TempDir;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};

/// Starts a sender whose home and working directory is `home`. Returns its log if it fails.
async fn try_start_sender(
    connection_string: &str,
    home: &Path,
    variables: &[(&str, &str)],
) -> Result<(), String> {
    let mut command = Storage::Postgres(connection_string.into()).build_command();
    command.current_dir(home).env("HOME", home).envs(variables.iter().copied());
    Process::try_start(&mut command).await.map(drop)
}

/// Asserts that a sender and psql both connect, or that both fail.
async fn assert_matches_psql(
    connection_string: &str,
    home: &Path,
    variables: &[(&str, &str)],
    is_accepted: bool,
) {
    let mut psql = Command::new(get_program_path("psql"));
    psql.args(["--no-psqlrc", "--no-password", "--command=SELECT", connection_string]);
    psql.current_dir(home).env_clear().envs(std::env::var("PATH").map(|path| ("PATH", path)));
    let output = psql.env("HOME", home).envs(variables.iter().copied()).output().unwrap();
    assert_eq!(output.status.success(), is_accepted, "psql {connection_string}: {output:?}");
    match try_start_sender(connection_string, home, variables).await {
        Ok(()) => assert!(is_accepted, "the sender accepted {connection_string}"),
        Err(log) => assert!(
            !is_accepted && log.contains("permanent database error"),
            "{connection_string}: {log}"
        ),
    }
}

/// Generates certificates with the commands of PostgreSQL's manual. They have only a common name.
/// `server` and `client` have no extensions, and `self-signed` is a CA.
fn generate_certificates() -> TempDir {
    let directory = TempDir::new().unwrap();
    let script = "
        new_key='-nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1'
        openssl req -x509 $new_key -subj /CN=root -keyout root.key -out root.crt
        openssl req -x509 $new_key -subj /CN=root -keyout other.key -out other.crt
        openssl req -x509 $new_key -subj /CN=db.test -keyout self-signed.key -out self-signed.crt
        issue_certificate() {
            openssl req -new $new_key -subj /CN=$2 -keyout $1.key |
                openssl x509 -req -CA root.crt -CAkey root.key -CAcreateserial -out $1.crt
        }
        issue_certificate server db.test
        issue_certificate client certified";
    let output = Command::new("sh").args(["-ec", script]).current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    directory
}

#[tokio::test]
async fn tls_settings_accept_and_reject_the_same_servers_as_psql() {
    let directory = generate_certificates();
    let home = directory.path();
    let certificate = Certificate::generate_for_loopback();
    fs::copy(&certificate.ca, home.join("modern-root.crt")).unwrap();
    let server = PostgresServer::start(None);
    execute_sql(&server.url, "CREATE ROLE certified LOGIN SUPERUSER").await;
    let base = format!("hostaddr=127.0.0.1 port={} user=postgres dbname=postgres", server.port);
    let assert_cases = async |cases: &[(&str, bool)]| {
        for (settings, is_accepted) in cases {
            assert_matches_psql(&format!("{base} {settings}"), home, &[], *is_accepted).await;
        }
    };
    assert_cases(&[("host=db.test sslmode=prefer", true), ("sslmode=require", false)]).await;

    let install_certificate = |cert: &Path, key: &Path| {
        for (name, path) in [("server.crt", cert), ("server.key", key)] {
            server.write_data_file(name, &fs::read(path).unwrap());
        }
        server.apply_config_files();
    };
    server.write_data_file("root.crt", &fs::read(home.join("root.crt")).unwrap());
    server.write_data_file("postgresql.conf", b"ssl = on\nssl_ca_file = 'root.crt'\n");
    let rules = b"hostssl all certified 127.0.0.1/32 cert\nhostssl all all 127.0.0.1/32 trust\n";
    server.write_data_file("pg_hba.conf", rules);
    install_certificate(&home.join("server.crt"), &home.join("server.key"));
    assert_cases(&[
        ("", true),
        ("sslmode=disable", false),
        ("host=db.test sslmode=allow", true),
        ("host=db.test sslmode=require", true),
        ("host=db.test sslmode=require ssl_max_protocol_version=TLSv1.2", true),
        ("host=db.test sslmode=require sslrootcert=other.crt", false),
        ("host=wrong.test sslmode=verify-ca sslrootcert=root.crt", true),
        ("host=wrong.test sslmode=verify-full sslrootcert=root.crt", false),
        ("host=db.test sslmode=verify-full sslrootcert=root.crt", true),
        ("user=certified sslmode=require", false),
        ("user=certified sslmode=require sslcert=client.crt sslkey=client.key", true),
    ])
    .await;

    install_certificate(&home.join("self-signed.crt"), &home.join("self-signed.key"));
    assert_cases(&[
        ("host=db.test sslmode=verify-full sslrootcert=self-signed.crt", true),
        ("host=wrong.test sslmode=verify-full sslrootcert=self-signed.crt", false),
        ("host=db.test sslmode=verify-ca sslrootcert=root.crt", false),
    ])
    .await;
    // Unlike libpq, the sender verifies a host that is not local when no sslmode is named.
    let log = try_start_sender(&format!("{base} host=db.test"), home, &[]).await.unwrap_err();
    assert!(log.contains("sslrootcert"), "{log}");

    install_certificate(&certificate.cert, &certificate.key);
    assert_cases(&[
        ("host=wrong.test sslmode=verify-ca sslrootcert=modern-root.crt", true),
        ("host=wrong.test sslmode=verify-full sslrootcert=modern-root.crt", false),
        ("host=wrong.test sslmode=verify-ca sslrootcert=root.crt", false),
    ])
    .await;
    // The system trusts the server's CA, but sslrootcert replaces the system's roots.
    let variables = [("SSL_CERT_FILE", "modern-root.crt")];
    let verified = format!("{base} host=localhost sslmode=verify-full");
    try_start_sender(&format!("{verified} sslrootcert=system"), home, &variables).await.unwrap();
    assert_matches_psql(&format!("{verified} sslrootcert=root.crt"), home, &variables, false).await;
}

#[tokio::test]
async fn variables_files_and_host_lists_work_as_in_psql() {
    let server = PostgresServer::start(None);
    execute_sql(&server.url, "CREATE ROLE app LOGIN SUPERUSER PASSWORD 'a?b c'").await;
    server.write_data_file("pg_hba.conf", b"host all all 127.0.0.1/32 scram-sha-256\n");
    server.apply_config_files();
    let directory = TempDir::new().unwrap();
    let home = directory.path();
    let port = server.port.to_string();
    let url = format!("postgres://app@127.0.0.1:{port}/postgres");

    assert_matches_psql(&url, home, &[], false).await;
    assert_matches_psql(&url, home, &[("PGPASSWORD", "wrong")], false).await;
    let variables = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", &port),
        ("PGUSER", "app"),
        ("PGPASSWORD", "a?b c"),
        ("PGDATABASE", "postgres"),
    ];
    assert_matches_psql("postgres://", home, &variables, true).await;
    let keywords = format!("host=127.0.0.1 port={port} user=app password='a?b c' dbname=postgres");
    assert_matches_psql(&keywords, home, &[("PGPASSWORD", "wrong")], true).await;

    fs::write(home.join(".pgpass"), format!("127.0.0.1:{port}:*:app:a?b c\n")).unwrap();
    fs::set_permissions(home.join(".pgpass"), fs::Permissions::from_mode(0o600)).unwrap();
    let service = format!("[shop]\nhost=127.0.0.1\nport={port}\nuser=app\ndbname=postgres\n");
    fs::write(home.join(".pg_service.conf"), service).unwrap();
    assert_matches_psql("service=shop", home, &[], true).await;

    // The kernel accepts connections to this listener, which never responds.
    let unresponsive = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = unresponsive.local_addr().unwrap();
    let url = format!("postgres://app@{address},127.0.0.1:{port}/postgres?connect_timeout=2");
    try_start_sender(&url, home, &[]).await.unwrap();
}

/// Servers before version 17 lack direct negotiation, so a proxy terminates TLS.
#[tokio::test]
async fn direct_tls_negotiation_offers_the_postgresql_protocol() {
    let server = PostgresServer::start(None);
    let certificate = Certificate::generate_for_loopback();
    let mut acceptor = load_acceptor(&certificate.cert, &certificate.key).unwrap();
    let mut config = acceptor.config().as_ref().clone();
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    acceptor = Arc::new(config).into();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, server_port) = (listener.local_addr().unwrap(), server.port);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let handshake = acceptor.accept(socket);
            tokio::spawn(async move {
                let mut client = handshake.await?;
                assert_eq!(client.get_ref().1.alpn_protocol(), Some(&b"postgresql"[..]));
                let mut server = TcpStream::connect(("127.0.0.1", server_port)).await?;
                copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    let url = format!("postgres://postgres@{address}?sslnegotiation=direct&sslrootcert=ca.pem");
    let url = format!("{url}&sslmode=verify-full");
    try_start_sender(&url, certificate.ca.parent().unwrap(), &[]).await.unwrap();
}

#[tokio::test]
async fn certificate_without_extensions_needs_intermediates_that_are_cas() {
    for is_ca in [true, false] {
        let directory = generate_certificates();
        let home = directory.path();
        let script = format!(
            "echo basicConstraints=CA:{is_ca} > extensions
            openssl req -new -key other.key -subj /CN=intermediate |
                openssl x509 -req -CA root.crt -CAkey root.key -extfile extensions -out ca.crt
            openssl req -new -key server.key -subj /CN=db.test |
                openssl x509 -req -CA ca.crt -CAkey other.key -CAcreateserial -out server.crt
            cat ca.crt >> server.crt"
        );
        let (_server, base) = start_server_after_script(home, &script);
        for (root_file, is_accepted) in [("root.crt", is_ca), ("other.crt", false)] {
            let settings = format!("{base} sslmode=verify-full sslrootcert={root_file}");
            assert_matches_psql(&settings, home, &[], is_accepted).await;
        }
    }
}

/// Runs `script` in `home`, and starts a server with its `server.crt`. Returns the server and its
/// connection string.
fn start_server_after_script(home: &Path, script: &str) -> (PostgresServer, String) {
    let output = Command::new("sh").args(["-ec", script]).current_dir(home).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut certificate = Certificate::generate_for_loopback();
    (certificate.cert, certificate.key) = (home.join("server.crt"), home.join("server.key"));
    let server = PostgresServer::start(Some(&certificate));
    let base = format!("host=db.test hostaddr=127.0.0.1 port={} user=postgres", server.port);
    (server, base)
}

#[tokio::test]
async fn ca_file_and_revocation_list_decide_whether_a_server_is_trusted() {
    // Without extensions, OpenSSL 3.0 issues a certificate of version 1.
    for issue_options in ["-extfile extensions", ""] {
        assert_trust_decisions(issue_options).await;
    }
}

async fn assert_trust_decisions(issue_options: &str) {
    let directory = generate_certificates();
    let home = directory.path();
    let script = r"
        echo subjectAltName=DNS:db.test > extensions
        openssl req -new -key server.key -subj /CN=db.test |
            openssl x509 -req -CA root.crt -CAkey root.key $issue_options -out server.crt
        printf '[ca]\ndefault_ca=a\n[a]\ndatabase=index\ncrlnumber=number\n' > ca.conf
        printf 'default_md=sha256\ncrl_extensions=b\n[b]\nauthorityKeyIdentifier=keyid\n' >> ca.conf
        touch index
        echo 01 > number
        ca='openssl ca -config ca.conf -cert root.crt -keyfile root.key -crldays 1'
        $ca -gencrl -out empty.crl
        $ca -revoke server.crt
        $ca -gencrl -out revoked.crl";
    let script = format!("issue_options='{issue_options}'{script}");
    let (_server, base) = start_server_after_script(home, &script);

    for (list, is_accepted) in [("empty.crl", true), ("revoked.crl", false)] {
        let settings = format!("{base} sslmode=verify-full sslrootcert=root.crt sslcrl={list}");
        assert_matches_psql(&settings, home, &[], is_accepted).await;
    }
    for (ca_file, is_accepted) in [("root.crt", true), ("other.crt", false)] {
        let mut command = Storage::Postgres(format!("{base} sslmode=require")).build_command();
        command.current_dir(home).env("HOME", home).args(["--ca-file", ca_file]);
        let result = Process::try_start(&mut command).await.map(drop);
        assert_eq!(result.is_ok(), is_accepted, "{ca_file}: {result:?}");
    }
}

#[tokio::test]
async fn unix_socket_directory_works_as_in_psql() {
    let directory = TempDir::new().unwrap();
    let server = PostgresServer::start(None);
    let server_port = server.port;
    let listener = tokio::net::UnixListener::bind(directory.path().join(".s.PGSQL.7")).unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(("127.0.0.1", server_port)).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
        }
    });
    // libpq ignores sslmode on a Unix socket.
    let host = directory.path().display();
    let url = format!("postgres:///postgres?host={host}&port=7&user=postgres&sslmode=require");
    try_start_sender(&url, directory.path(), &[]).await.unwrap();
}
