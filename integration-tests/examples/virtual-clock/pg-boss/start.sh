#!/bin/sh
# Runs PostgreSQL and the worker. The retries are due on the database's clock, so both must be here.
set -e
as_owner=
if [ "$(id -u)" = 0 ]; then
  chown postgres "$PGHOST"
  as_owner="runuser --user postgres --"
fi
$as_owner "${POSTGRES_BIN:+$POSTGRES_BIN/}initdb" --no-sync --username postgres "$PGHOST/data"
$as_owner "${POSTGRES_BIN:+$POSTGRES_BIN/}pg_ctl" --pgdata "$PGHOST/data" --wait start \
  --options "-k $PGHOST -c listen_addresses= -c fsync=off"
exec node worker.js
