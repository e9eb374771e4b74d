//! A temporary PostgreSQL server that a test can crash and restart.

use std::{
    env, fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;
use tokio_postgres::Client;

use crate::{certificate::Certificate, network::find_free_port, timing::wait_until};

const NOBODY_UID: u32 = 65_534;

/// Dropping the server stops it and deletes its data.
pub struct PostgresServer {
    pub url: String,
    pub port: u16,
    directory: TempDir,
}

/// Returns the user to switch to, if any. PostgreSQL refuses to run as root.
pub fn get_server_uid() -> Option<u32> {
    rustix::process::geteuid().is_root().then_some(NOBODY_UID)
}

/// Resolves a PostgreSQL program in `$POSTGRES_BIN`, or on `PATH` if that is unset.
pub fn get_program_path(program: &str) -> PathBuf {
    env::var_os("POSTGRES_BIN").map(PathBuf::from).unwrap_or_default().join(program)
}

impl PostgresServer {
    /// With a `certificate`, the server accepts only TLS connections.
    pub fn start(certificate: Option<&Certificate>) -> Self {
        let directory = TempDir::new().expect("the temporary directory is writable");
        chown(directory.path(), get_server_uid(), None).expect("this user owns the directory");
        // PostgreSQL does not accept port 0.
        let port = find_free_port();
        let url = format!("postgres://postgres@127.0.0.1:{port}/postgres");
        let server = Self { url, port, directory };
        server.run_program(
            "initdb",
            &["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"],
        );

        let mut settings = format!(
            "port = {port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\n\
             max_connections = 300\n"
        );
        if let Some(certificate) = certificate {
            settings += "ssl = on\n";
            let read_pem = |path| fs::read(path).expect("the PEM file is readable");
            server.write_data_file("server.crt", &read_pem(&certificate.cert));
            server.write_data_file("server.key", &read_pem(&certificate.key));
            server.write_data_file("pg_hba.conf", b"hostssl all all 127.0.0.1/32 trust\n");
        }
        server.write_data_file("postgresql.auto.conf", settings.as_bytes());
        server.restart();
        server
    }

    /// Returns the URL that reaches the server through a proxy on `port`.
    pub fn build_url(&self, port: u16) -> String {
        self.url.replace(&format!(":{}/", self.port), &format!(":{port}/"))
    }

    /// Returns a directory that the server's user owns, and that is deleted with the server.
    pub fn get_directory(&self) -> &Path {
        self.directory.path()
    }

    /// Stops the server without a checkpoint, so that the next start runs crash recovery.
    pub fn crash(&self) {
        self.run_program("pg_ctl", &["stop", "--mode=immediate"]);
    }

    pub fn restart(&self) {
        self.run_program("pg_ctl", &["start", "--log=log"]);
    }

    /// Restarts the running server, because a reload would return before it has taken effect.
    pub fn apply_config_files(&self) {
        self.run_program("pg_ctl", &["restart", "--mode=fast", "--log=log"]);
    }

    pub fn write_data_file(&self, name: &str, content: &[u8]) {
        let path = self.directory.path().join("data").join(name);
        fs::write(&path, content).expect("the data directory is writable");
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).expect("chmod succeeds");
        chown(&path, get_server_uid(), None).expect("chown succeeds");
    }

    fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(get_program_path(program));
        command.current_dir(self.directory.path()).env("PGDATA", "data");
        if let Some(uid) = get_server_uid() {
            command.uid(uid).gid(uid);
        }
        command
    }

    fn run_program(&self, program: &str, arguments: &[&str]) {
        let output = self.build_command(program).args(arguments).output().unwrap_or_else(|error| {
            panic!("cannot run {program} ({error}); set POSTGRES_BIN to its directory")
        });
        assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        // This fails harmlessly if the test has already crashed the server.
        let _ = self.build_command("pg_ctl").args(["stop", "--mode=immediate"]).output();
    }
}

/// Connects to the server at `url`, without TLS.
pub async fn connect_client(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls)
        .await
        .expect("the test database accepts connections");
    tokio::spawn(connection);
    client
}

pub async fn execute_sql(url: &str, sql: &str) {
    connect_client(url).await.batch_execute(sql).await.expect("the SQL statements succeed");
}

/// Polls the SQL expression `condition` until it is true.
pub async fn wait_for_condition(url: &str, condition: &str) {
    let client = connect_client(url).await;
    let statement = client.prepare(&format!("SELECT {condition}")).await.expect("the SQL is valid");
    let evaluate_condition =
        async || client.query_one(&statement, &[]).await.expect("the query succeeds").get(0);
    wait_until(condition, evaluate_condition).await;
}
