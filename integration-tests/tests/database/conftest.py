"""One PostgreSQL server for each test process, and one database for each test."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

from database_drill import PASSWORD, DatabaseUnderTest
from harness import TIMEOUT_SECONDS, reserve_port

NOBODY_UID = 65534
CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    " -addext subjectAltName=IP:127.0.0.1 -keyout data/server.key -out data/server.crt"
)


@pytest.fixture(scope="session")
def server_url():
    """Yields a URL with `{}` for the database. The server accepts only TLS with SCRAM."""
    # PostgreSQL refuses to run as root, and another user cannot enter pytest's directories.
    user = NOBODY_UID if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as name, reserve_port() as port:
        directory = Path(name)
        (directory / "password").write_text(PASSWORD)
        if user:
            shutil.chown(directory, user)

        def run_as_owner(command):
            env = os.environ | {"PATH": f"{os.environ['POSTGRES_BIN']}:{os.environ['PATH']}"}
            arguments = {"cwd": directory, "env": env, "user": user, "timeout": TIMEOUT_SECONDS}
            subprocess.run(command, shell=True, check=True, capture_output=True, **arguments)

        run_as_owner("initdb -D data -U app --pwfile password -E UTF8 --no-locale --no-sync")
        run_as_owner(CERTIFICATE_COMMAND)
        (directory / "data/pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256")
        settings = f"-p {port} -h 127.0.0.1 -k '' -c ssl=on -c fsync=off -c autovacuum=off"
        run_as_owner(f'pg_ctl start -D data -l log -o "{settings}"')
        try:
            query = f"sslmode=verify-full&sslrootcert={directory}/data/server.crt"
            yield f"postgresql://app:{PASSWORD.replace('@', '%40')}@127.0.0.1:{port}/{{}}?{query}"
        finally:
            run_as_owner("pg_ctl stop -D data -m immediate")


@pytest.fixture
def database(server_url, tmp_path):
    name = f"shop_{uuid.uuid4().hex}"
    with psycopg.connect(server_url.format("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    with psycopg.connect(server_url.format(name), autocommit=True) as connection:
        yield DatabaseUnderTest(server_url.format(name), connection, tmp_path)
