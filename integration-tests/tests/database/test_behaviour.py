"""What the drill reports, reads and leaves behind when it has a [database] table."""

import re
import signal
import subprocess

import psycopg
import pytest

from database_drill import SOURCES, select_checks
from harness import TIMEOUT_SECONDS, reserve_port, wait_until

TABLES = ('url_env = "SHOP_DATABASE_URL"', 'url_env = "SHOP_DATABASE_URL"\ntables = ')
OTHER_SESSIONS = """SELECT state FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()"""


def list_tables(*names):
    return [(TABLES[0], TABLES[1] + str(list(names)))]


def test_failure_shows_both_requests_and_masks_other_values(database):
    report = database.directory / "report.html"
    check = "concurrent-duplicate"
    drill = database.drill_style("check_then_insert", select_checks(check), "--html", report)
    message = drill.checks[check]["message"]
    left, right = zip(*re.findall(r"(?m)^(.*) \|(.*)$", message), strict=True)
    assert "invoice.paid" in left[0] and "again" in right[0], message
    paused_index = next(index for index, text in enumerate(left) if ">>> paused at" in text)
    assert "COMMIT" in "".join(right[paused_index:]), message
    assert "[4200, ***, 'in_<object>']" in " ".join("".join(left).split()), message
    assert "paused at" in report.read_text()
    assert "sk_live" not in message + report.read_text()


def test_table_that_may_be_a_log_is_named_and_tables_decides(database):
    drill = database.drill_style("write_unnamed_log", "--only=accepts-valid,duplicate")
    assert (drill.exit_code, drill.get_checks("warned")) == (0, ["duplicate"]), str(drill)
    assert re.search("changed notes;.*database.tables decides", str(drill), re.DOTALL)
    summary = drill.checks["accepts-valid"]["message"]
    assert "effects: credits, invoices" in summary and "as logs: audit_log" in summary, summary

    for names, status in [(["Invoices", "public.credits"], "passed"), (["notes"], "failed")]:
        replacements = list_tables(*names)
        drill = database.drill_style(
            "write_unnamed_log", "--only=duplicate", replacements=replacements
        )
        assert drill.get_checks(status) == ["duplicate"], str(drill)


def test_row_that_objects_share_is_never_passed_in_silence(database):
    drill = database.drill_style("update_shared_row", "--only=duplicate")
    assert drill.get_checks("warned") == ["duplicate"], str(drill)
    assert "the events change totals" in str(drill)

    drill = database.drill_style("update_shared_row", replacements=list_tables("credits", "totals"))
    assert drill.exit_code == 2 and "has totals, whose changed rows" in drill.stderr, str(drill)


def test_written_probe_takes_precedence_and_still_gets_faults(database):
    query = "SELECT count(*) FROM credits JOIN invoices i ON i.id = invoice_id WHERE provider_id ="
    probe = f"""[probe]
command = '''"$POSTGRES_BIN/psql" "$SHOP_DATABASE_URL" -Atc "{query} 'in_$HOOKPROOF_OBJECT_ID'"'''
[database]"""
    replacements = [("[database]", probe), ("4200}}'", '4200}}\'\nexpect = { "" = 1 }')]
    check = "concurrent-duplicate"
    drill = database.drill_style(
        "check_then_insert", select_checks(check), replacements=replacements
    )
    assert re.search("observed: the whole state = 2.*paused at", str(drill), re.DOTALL), str(drill)


def count_scans(database):
    # A session reports its statistics at once only when it ends.
    wait_until(lambda: not database.connection.execute(OTHER_SESSIONS).fetchall())
    query = "SELECT sum(seq_scan) FROM pg_stat_user_tables WHERE pg_relation_size(relid) > 3e6"
    return database.connection.execute(query).fetchone()[0]


@pytest.mark.parametrize("has_free_space", [False, True])
def test_large_table_is_scanned_only_if_nothing_else_finds_its_rows(has_free_space, database):
    # Building an index counts as a scan, so the session that creates the tables must end too.
    with psycopg.connect(database.url, autocommit=True) as connection:
        connection.execute((SOURCES / "schema.sql").read_text())
        connection.execute("""
            ALTER TABLE credits DROP CONSTRAINT credits_pkey, DROP CONSTRAINT credits_invoice_id_fkey;
            INSERT INTO invoices (provider_id, status, version)
                SELECT n, 'old', 1 FROM generate_series(1, 50000) n;
            INSERT INTO credits SELECT gen_random_uuid(), 1, n, '' FROM generate_series(1, 50000) n;
            INSERT INTO audit_log (message) SELECT 'old' FROM generate_series(1, 100000);
        """)
        if has_free_space:
            connection.execute("DELETE FROM credits WHERE amount < 2000")
            connection.execute("VACUUM credits")
    initial_count = count_scans(database)
    drill = database.drill_style("claim_before_work", "--only=accepts-valid,duplicate")
    summary = drill.checks["accepts-valid"]["message"]
    assert drill.exit_code == 0 and "effects: credits, invoices" in summary, summary
    assert ("scanned at each read" in summary) == has_free_space, summary
    assert (count_scans(database) > initial_count) == has_free_space


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_drill_leaves_no_process_or_transaction(signal_number, database):
    marker = f"use_transaction:{database.directory.name}-{database.connection.info.dbname}"
    arguments = database.build_command(marker, "--only=crash-recovery")
    with subprocess.Popen(**arguments, stdout=subprocess.DEVNULL) as drill:
        list_sessions = lambda: database.connection.execute(OTHER_SESSIONS).fetchall()  # noqa: E731
        wait_until(lambda: ("idle in transaction",) in list_sessions())
        drill.send_signal(signal_number)
        drill.wait(TIMEOUT_SECONDS)
    wait_until(lambda: not list_sessions())
    wait_until(lambda: subprocess.run(["pgrep", "-f", marker], capture_output=True).returncode)


def test_unreachable_database_is_an_error(database):
    with reserve_port() as port:
        database.url = re.sub(r":\d+/", f":{port}/", database.url)
        drill = database.drill_style("use_transaction")
    assert drill.exit_code == 2 and "cannot connect to the database" in drill.stderr, str(drill)


def test_receiver_that_bypasses_the_proxy_is_an_error(database):
    (database.directory / "url").write_text(database.url)
    bypass = "start = 'unset PGHOSTADDR; DATABASE_URL=$(cat url) "
    drill = database.drill_style("use_transaction", replacements=[("start = '", bypass)])
    assert drill.exit_code == 2 and "passed through the drill's proxy" in drill.stderr, str(drill)


@pytest.mark.parametrize(
    ("style", "replacements", "cause"),
    [
        ("change_nothing", [], "the events changed no row"),
        ("use_transaction", list_tables("invoice"), '"invoice", which is no table'),
        ("use_transaction", [("start =", "readiness_check =")], "requires start in [receiver]"),
    ],
)
def test_file_that_shows_no_effect_is_an_error(style, replacements, cause, database):
    timeout = (TABLES[0], TABLES[0] + '\ntimeout = "1s"')
    drill = database.drill_style(style, replacements=[timeout, *replacements])
    assert drill.exit_code == 2 and cause in drill.stderr, str(drill)
