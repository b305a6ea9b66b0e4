#!/bin/sh
# Starts PostgreSQL. The first start makes the database `reprise`, and the role that owns it.
set -eu

if [ ! -d "$PGDATA" ]; then
    : "${REPRISE_DATABASE_PASSWORD:?is not set}"
    partial=$PGDATA.partial
    rm -rf "$partial"
    initdb --pgdata="$partial" --username=postgres --encoding=UTF8 --locale=C --data-checksums \
        --auth-local=peer --auth-host=reject --no-instructions
    printf '%s\n' 'local all all peer' 'host reprise reprise all scram-sha-256' \
        >"$partial/pg_hba.conf"
    pg_ctl start --pgdata="$partial" --options="-k $PGHOST -h ''"
    psql --quiet --set=ON_ERROR_STOP=1 <<'END'
\set password `printenv REPRISE_DATABASE_PASSWORD`
CREATE ROLE reprise LOGIN PASSWORD :'password';
CREATE DATABASE reprise OWNER reprise;
END
    pg_ctl stop --pgdata="$partial"
    mv "$partial" "$PGDATA"
fi
unset REPRISE_DATABASE_PASSWORD
exec postgres -k "$PGHOST" -h '*'
