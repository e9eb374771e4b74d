//! The `hookproof` command, as a user's shell would run it.

use std::{fs, path::PathBuf};

use hookproof::Hookproof;
use hookproof_integration_tests::{Process, build_command};
use hookproof_runtime::Dial;
use tempfile::TempDir;

use crate::{peer_processes::build_http_client, statistics::ResultTable};

pub struct Shell {
    directory: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Shell {
    pub fn new(variables: &[(&'static str, &str)]) -> Self {
        let variables = variables.iter().map(|(name, value)| (*name, value.to_string())).collect();
        Self { directory: TempDir::new().expect("the temporary directory is writable"), variables }
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.directory.path().join(name);
        fs::write(&path, content).expect("the write succeeds");
        path
    }

    /// Splits `line` at spaces and runs it, asserts success, and returns its standard output.
    pub async fn run_line(&self, line: &str) -> Vec<u8> {
        let mut hookproof = build_command("hookproof");
        hookproof.args(line.split(' ')).envs(self.variables.clone()).current_dir(&self.directory);
        let output = hookproof.output().await.expect("the process runs");
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(output.status.success(), "{line}: {stdout}{stderr}");
        output.stdout
    }

    /// Adds a row for the command `name`. `{n}` in `arguments` is replaced by the index of the run.
    pub async fn measure_command(&self, table: &mut ResultTable, name: &str, arguments: &str) {
        let line =
            |number: usize| format!("{name} {arguments}").replace("{n}", &number.to_string());
        table
            .measure_call(&format!("`{name}`"), async |number| {
                self.run_line(line(number).trim()).await
            })
            .await;
    }
}

/// `hookproof up`, with a client for each of its interfaces.
pub struct Daemons {
    process: Process,
    pub kit: Hookproof,
    pub shell: Shell,
    browser: reqwest::Client,
}

impl Daemons {
    pub async fn start() -> Self {
        let process = Process::start(build_command("hookproof").arg("up")).await;
        let [sender, verifier] = ["sender", "verifier"].map(|name| process.get_address(name));
        let connect = |address| Dial::plain(address).connect().expect("the address is valid");
        let kit = Hookproof::join(connect(sender), connect(verifier));
        let shell = Shell::new(&[("HOOKPROOF_SENDER", sender), ("HOOKPROOF_VERIFIER", verifier)]);
        Self { process, kit, shell, browser: build_http_client() }
    }

    /// Measures a request for `path` on the live page, whose response must contain `text`.
    pub async fn measure_page(&self, table: &mut ResultTable, name: &str, path: &str, text: &str) {
        let url = format!("{}{path}", self.process.get_address("page").trim_end_matches('/'));
        let fetch = async |_| {
            let response = self
                .browser
                .get(&url)
                .send()
                .await
                .and_then(|response| response.error_for_status());
            assert!(
                response
                    .expect("the server responds")
                    .text()
                    .await
                    .expect("the value is UTF-8")
                    .contains(text)
            );
        };
        table.measure_call(&format!("The page: {name}"), fetch).await;
    }

    /// Uses SIGTERM, so that the process deletes its temporary store.
    pub async fn stop(mut self) {
        self.process.terminate().await;
    }
}
