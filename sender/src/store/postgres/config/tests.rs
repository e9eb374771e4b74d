//! Tests of the settings. None of them opens a connection.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    error::Result,
    parameters::Parameters,
    target::{Target, list_targets},
    tls::TlsMode,
};

fn resolve_targets(
    connection_string: &str,
    home_directory: Option<&Path>,
    variables: &[(&str, &str)],
) -> Result<Vec<Target>> {
    let get_variable = |name: &str| {
        variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
    };
    list_targets(&Parameters::resolve(
        connection_string,
        home_directory.map(Into::into),
        get_variable,
    )?)
}

/// Formats each target as `user:password@host:port/dbname`.
fn format_targets(targets: &[Target]) -> String {
    let format_target = |Target { host, port, driver_config: config, .. }: &Target| {
        let password = String::from_utf8_lossy(config.get_password().unwrap_or_default());
        let (user, dbname) = (config.get_user().unwrap(), config.get_dbname().unwrap_or_default());
        format!("{user}:{password}@{host}:{port}/{dbname}")
    };
    targets.iter().map(format_target).collect::<Vec<_>>().join(" ")
}

#[test]
fn connection_string_overrides_variables() {
    let variables = [("PGHOST", "env"), ("PGPORT", "1"), ("PGUSER", "u"), ("PGPASSWORD", "p")];
    for (connection_string, expected) in [
        ("postgres://", "u:p@env:1/"),
        ("shop", "u:p@env:1/shop"),
        ("postgresql://db/shop", "u:p@db:1/shop"),
        ("postgres://a:b%40@[::1]:2,db/shop", "a:b@@::1:2/shop a:b@@db:5432/shop"),
        ("postgres://db/shop?user=a@b&host=x,y&port=3", "a@b:p@x:3/shop a@b:p@y:3/shop"),
        ("postgres://a:b/c?d@db/shop", "a:b/c?d@db:1/shop"),
        ("postgres://%2Frun%2Fpg/shop?client_encoding=UTF8", "u:p@/run/pg:1/shop"),
        (r" host = db  password='a \'b' dbname=c\ d port=''", "u:a 'b@db:5432/c d"),
        ("host='' hostaddr=10.0.0.1 password=a?b", "u:a?b@10.0.0.1:1/"),
    ] {
        let targets = resolve_targets(connection_string, None, &variables).unwrap();
        assert_eq!(format_targets(&targets), expected, "{connection_string}");
    }
}

#[test]
fn any_password_survives_both_syntaxes_and_no_error_quotes_it() {
    let mut rng = fastrand::Rng::with_seed(1);
    let alphabet: Vec<_> = "a1 '\\=&?@:/%,[]é".chars().collect();
    for _ in 0..2000 {
        let mut generate_text =
            || (0..rng.usize(..4)).map(|_| *rng.choice(&alphabet).unwrap()).collect::<String>();
        let password = format!("{}Secret9{}", generate_text(), generate_text());
        let encoded = utf8_percent_encode(&password, NON_ALPHANUMERIC);
        let escaped = password.replace('\\', r"\\").replace('\'', r"\'");
        for text in
            [format!("postgres://u:{encoded}@db"), format!("user=u password='{escaped}' host=db")]
        {
            let targets = resolve_targets(&text, None, &[]).unwrap();
            assert_eq!(format_targets(&targets), format!("u:{password}@db:5432/"));
        }
        for text in [format!("postgres://u:{password}@db"), format!("password={password} user=u")] {
            if let Err(error) = resolve_targets(&text, None, &[]) {
                assert!(!error.to_string().contains("Secret9"), "{text}: {error}");
            }
        }
    }
}

#[test]
fn service_file_overrides_variables_and_password_file_matches_each_host() {
    let home = tempfile::tempdir().unwrap();
    let services =
        "[other]\nport=9\n\n[shop]\n# comment\nhost=a,b\nuser=app\ndbname=x\n[last]\nport=8";
    fs::write(home.path().join(".pg_service.conf"), services).unwrap();
    let password_file = home.path().join(".pgpass");
    fs::write(&password_file, "a:2:*:*:wrong\na:1:shop:app:fir\\:st\n*:*:*:app:second\n").unwrap();
    let variables = [("PGSERVICE", "shop"), ("PGUSER", "u"), ("PGPORT", "1")];
    for (mode, expected) in
        [(0o600, "app:fir:st@a:1/shop app:second@b:1/shop"), (0o644, "app:@a:1/shop app:@b:1/shop")]
    {
        fs::set_permissions(&password_file, fs::Permissions::from_mode(mode)).unwrap();
        let targets = resolve_targets("dbname=shop", Some(home.path()), &variables).unwrap();
        assert_eq!(format_targets(&targets), expected);
    }
}

#[test]
fn tls_is_verified_by_default_unless_the_host_is_local() {
    for (connection_string, expected) in [
        ("host=db", TlsMode::VerifyFull),
        ("hostaddr=10.0.0.1", TlsMode::VerifyFull),
        ("host=localhost hostaddr=10.0.0.1", TlsMode::VerifyFull),
        ("host=localhost sslrootcert=ca.pem", TlsMode::VerifyFull),
        ("host=db sslmode=require sslrootcert=system", TlsMode::VerifyFull),
        ("host=localhost", TlsMode::Allow),
        ("host=db sslmode=prefer", TlsMode::Prefer),
        ("postgres://db?ssl=true", TlsMode::Require),
        ("host=/run/pg sslmode=verify-full", TlsMode::Disable),
    ] {
        let targets = resolve_targets(connection_string, None, &[("PGUSER", "u")]).unwrap();
        assert_eq!(targets[0].tls_mode, expected, "{connection_string}");
    }
}

#[test]
fn invalid_and_unenforceable_settings_are_named() {
    for (connection_string, expected) in [
        ("", "empty"),
        ("mysql://u:p@db", "not a URL"),
        ("postgres://db?sslmod=require", "\"sslmod\" does not exist"),
        ("host=db sslmode=full", "sslmode must be one of"),
        ("host=db sslmode=prefer sslnegotiation=direct", "sslmode must be require"),
        ("host=a,b,c port=1,2", "port must be"),
        ("host=db gssencmode=require", "gssencmode is not supported"),
        ("host=db require_auth=md5", "require_auth is not supported"),
    ] {
        let error = resolve_targets(connection_string, None, &[("PGUSER", "u")]).err().unwrap();
        assert!(error.to_string().contains(expected), "{connection_string}: {error}");
    }
}
