//! Writes a drill file for a receiver, and runs the real command on it.

use std::{fs, path::PathBuf};

use hookproof_integration_tests::{build_command, with_timeout};
use hookproof_proto::{signing::Scheme, v1};
use serde_json::Value;
use tempfile::TempDir;

use crate::receiver::{Receiver, Style};

/// These secrets are valid in every HMAC scheme, and easy to search for in output.
pub const SECRETS: [&str; 2] = ["whsec_bWFya2VyLW5ldy1zZWNyZXQ=", "whsec_bWFya2VyLW9sZC1zZWNyZXQ="];
pub const RETIRED_SECRET: &str = "whsec_bWFya2VyLXJldGlyZWQ=";

pub const CREATED: &str = r#"
[[events]]
body = '{"id":"{{event_id}}","type":"created","data":{"id":"{{object_id}}","status":"active","version":9}}'
expect = { "/status" = "active", "/emails" = 1 }
"#;
pub const UPDATED: &str = r#"
[[events]]
body = '{"id":"{{event_id}}","type":"updated","data":{"id":"{{object_id}}","status":"past_due","version":10}}'
expect = { "/status" = "past_due", "/emails" = 1 }
"#;
pub const CANCELLED: &str = r#"
[[events]]
body = '{"id":"{{event_id}}","type":"updated","data":{"id":"{{object_id}}","status":"cancelled","version":11}}'
expect = { "/status" = "cancelled", "/emails" = 1 }
"#;
pub const PROBE: &str = r#"
[probe]
url = "http://ADDRESS/state/{{object_id}}"
timeout = "2s"
"#;

/// Returns `secret`, or a generated one if `scheme` needs another format.
fn adapt_secret(scheme: &str, secret: &str) -> String {
    let signing = v1::Signing { scheme: scheme.into(), ..Default::default() };
    match scheme {
        "discord" | "sendgrid" | "basic" => Scheme::new(&signing).unwrap().generate_secret(),
        _ => secret.into(),
    }
}

pub struct DrillFixture {
    pub directory: TempDir,
    pub address: String,
    /// The lines of the drill file that precede its events.
    pub preamble: String,
}

pub struct DrillOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl DrillFixture {
    pub async fn new(styles: &[Style]) -> Self {
        Self::with_scheme("timestamped-hmac", styles).await
    }

    pub async fn with_scheme(scheme: &str, styles: &[Style]) -> Self {
        let secrets = SECRETS.map(|secret| adapt_secret(scheme, secret)).into();
        Self::with_signing(
            v1::Signing { scheme: scheme.into(), secrets, ..Default::default() },
            styles,
        )
        .await
    }

    pub async fn with_signing(signing: v1::Signing, styles: &[Style]) -> Self {
        let directory = TempDir::new().unwrap();
        let address = Receiver::start(&signing, styles, directory.path().into()).await.to_string();
        let v1::Signing { scheme, secrets, .. } = signing;
        let retired_secret = adapt_secret(&scheme, RETIRED_SECRET);
        let preamble = format!(
            "url = 'http://ADDRESS/marker-path'\nack_deadline = '1m'\n[signing]\n\
             scheme = '{scheme}'\nsecrets = {secrets:?}\nretired_secrets = ['{retired_secret}']\n"
        );
        Self { directory, address, preamble }
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Runs the drill with `--format json`.
    pub async fn run_drill(&self, sections: &[&str]) -> DrillOutput {
        self.run_drill_with_flags(sections, &["--format", "json"]).await
    }

    /// Like `run_drill`, for only the checks in the comma-separated `names`.
    pub async fn run_checks(&self, sections: &[&str], names: &str) -> DrillOutput {
        self.run_drill_with_flags(sections, &["--format=json", "--only", names]).await
    }

    pub async fn run_drill_with_flags(&self, sections: &[&str], flags: &[&str]) -> DrillOutput {
        let text = self.preamble.clone() + &sections.concat();
        fs::write(self.resolve_path("drill.toml"), text.replace("ADDRESS", &self.address)).unwrap();
        let mut drill = build_command("hookproof");
        drill.arg("drill").arg(self.resolve_path("drill.toml")).args(flags);
        let output = with_timeout("the drill to exit", drill.output()).await.unwrap();
        DrillOutput {
            exit_code: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl DrillOutput {
    fn parse_checks(&self) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.stdout).expect(&self.stderr);
        assert_eq!(report["passed"], self.exit_code == 0);
        report["checks"].as_array().unwrap().clone()
    }

    /// Lists the names of the checks that have `status`.
    pub fn list_checks_with_status(&self, status: &str) -> Vec<String> {
        let checks = self.parse_checks().into_iter().filter(|check| check["status"] == status);
        checks.map(|check| check["name"].as_str().unwrap().into()).collect()
    }

    #[track_caller]
    pub fn assert_check(&self, name: &str, status: &str, substrings: &[&str]) {
        let check =
            self.parse_checks().into_iter().find(|check| check["name"] == name).expect(name);
        let message = check["message"].as_str().unwrap();
        assert_eq!(check["status"], status, "{name}: {message}");
        for expected in substrings {
            assert!(message.contains(expected), "{name} lacks {expected:?}: {message}");
        }
    }

    #[track_caller]
    pub fn assert_no_failure_or_warning(&self) {
        let mut unexpected_checks = self.list_checks_with_status("warned");
        // The receiver deduplicates by event id alone, which is correct and causes this warning.
        unexpected_checks.retain(|name| name != "same-change");
        unexpected_checks.extend(self.list_checks_with_status("failed"));
        assert!(
            self.exit_code == 0 && unexpected_checks.is_empty(),
            "{unexpected_checks:?} {}{}",
            self.stdout,
            self.stderr
        );
    }

    #[track_caller]
    pub fn assert_usage_error(&self, expected: &str) {
        assert_eq!(self.exit_code, 2, "{}{}", self.stdout, self.stderr);
        assert!(self.stderr.contains(expected), "no {expected:?} in {}", self.stderr);
    }
}
