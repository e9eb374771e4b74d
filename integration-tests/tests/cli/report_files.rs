//! The report files of an audit or a drill that cannot start or finish.

use std::{fs, net::TcpListener};

use hookproof_integration_tests::{send_signal, shell::Shell, with_timeout};
use rustix::process::Signal;

const REPORT_FLAGS: &str = "--junit report.xml --html=report.html";
const PREVIOUS_REPORT: &str = "<previous-report/>";
const CONTRACT: &str = "[policy]\nmax_attempts = 2\nbase_delay = '1m'\n";

fn write_previous_reports(shell: &Shell) {
    shell.write_file("report.xml", PREVIOUS_REPORT);
    shell.write_file("report.html", PREVIOUS_REPORT);
}

#[track_caller]
fn assert_reports_have_error(shell: &Shell, expected: &str) {
    let (junit, html) = (shell.read_file("report.xml"), shell.read_file("report.html"));
    assert!(junit.contains(r#"errors="1""#) && junit.contains(expected), "{expected}: {junit}");
    assert!(html.contains(expected), "{expected}: {html}");
}

/// Writes `audit.toml` and `drill.toml`. The drill's receiver is the result, and never responds.
fn write_input_files(shell: &Shell) -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let drill = format!(
        "url = 'http://{address}'\n[signing]\nsecrets = ['whsec_c2VjcmV0']\n[[events]]\nbody = '{{}}'\n"
    );
    shell.write_file("drill.toml", drill);
    shell.write_file("audit.toml", CONTRACT);
    listener
}

#[tokio::test]
async fn run_that_cannot_start_replaces_the_previous_reports() {
    let shell = Shell::new();
    let _listener = write_input_files(&shell);
    shell.write_file("invalid.toml", "[");
    for command in ["audit", "drill"] {
        for (arguments, expected) in [
            ("missing.toml".into(), "cannot read missing.toml"),
            ("invalid.toml".into(), "this is not TOML"),
            (format!("{command}.toml --only unknown"), "is not a check"),
            (format!("{command}.toml --unknown"), "invalid command line"),
            (format!("{command}.toml --format unknown"), "invalid command line"),
            (String::new(), "invalid command line"),
        ] {
            write_previous_reports(&shell);
            let line = format!("{command} {arguments} {REPORT_FLAGS}");
            shell.run_line(&line).await.assert_exit_code(2);
            assert_reports_have_error(&shell, expected);
        }
    }
}

#[tokio::test]
async fn terminated_run_replaces_the_previous_reports() {
    for command in ["audit", "drill"] {
        for signal in [Signal::TERM, Signal::USR1, Signal::KILL] {
            let shell = Shell::new();
            let _listener = write_input_files(&shell);
            write_previous_reports(&shell);
            let (mut child, mut output) =
                shell.stream_stdout(&format!("{command} {command}.toml {REPORT_FLAGS}"));
            output.wait_for_line(command).await;
            send_signal(&child, signal);
            with_timeout("the command to exit", child.wait()).await.unwrap();
            assert_reports_have_error(&shell, "did not finish");
            assert!(signal == Signal::KILL || shell.count_temp_files() == 0, "{signal:?}");
        }
    }
}

#[tokio::test]
async fn invalid_report_path_does_not_preserve_the_other_report() {
    let shell = Shell::new();
    shell.write_file("audit.toml", CONTRACT);
    fs::create_dir(shell.get_directory().join("directory")).unwrap();
    for (path, expected) in [("directory", "cannot write"), ("audit.toml", "would overwrite")] {
        write_previous_reports(&shell);
        let line = format!("audit audit.toml --junit {path} --html report.html");
        shell.run_line(&line).await.assert_usage_error(expected);
        assert!(shell.read_file("report.html").contains("did not finish"));
    }
    assert_eq!(shell.read_file("audit.toml"), CONTRACT);
}

#[tokio::test]
async fn help_and_a_misplaced_input_file_overwrite_nothing() {
    let shell = Shell::new();
    for name in ["audit.toml", "contract"] {
        shell.write_file(name, CONTRACT);
        shell.run_line(&format!("audit --junit {name}")).await.assert_exit_code(2);
        assert_eq!(shell.read_file(name), CONTRACT);
    }
    write_previous_reports(&shell);
    shell.run_line(&format!("audit {REPORT_FLAGS} --help")).await.assert_exit_code(0);
    assert_eq!(shell.read_file("report.xml"), PREVIOUS_REPORT);
}
