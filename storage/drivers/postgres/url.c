#include "storage/drivers/postgres/url.h"

#include "base/mem.h"
#include "storage/drivers/postgres/errors.h"

#include <string.h>

/* The URL overrides each, and so does its variable, if it has one. */
static const struct {
    const char *keyword, *value, *variable;
} defaults[] = {
    {"target_session_attrs", "read-write", "PGTARGETSESSIONATTRS"},
    {"connect_timeout", "5", "PGCONNECT_TIMEOUT"},
    {"keepalives_idle", "10"},
    {"keepalives_interval", "5"},
    {"keepalives_count", "3"},
    {"fallback_application_name", "reprise"},
};

static int malformed(struct error *err, const char *why)
{
    return error_set(err, ERR_INVALID, "invalid_configuration",
                     "the database's URL %s. Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME"
                     "?OPTION=VALUE, with any @, /, ? or %% within a part percent-encoded",
                     why);
}

int pg_url_check(const char *url, struct error *err)
{
    if (strncmp(url, "postgresql://", 13) != 0 && strncmp(url, "postgres://", 11) != 0)
        return malformed(err, "does not begin with postgresql://");
    const char *rest = strchr(url, '/') + 2, *at = strrchr(rest, '@');
    if (at && at != rest + strcspn(rest, "@/?"))
        return malformed(err, "has an @ that does not end the user and password");
    PQconninfoOption *options = PQconninfoParse(url, NULL);
    if (!options)
        return malformed(err, "is malformed, or has an option that libpq does not know");
    bool bad_port = false;
    for (const PQconninfoOption *option = options; option->keyword; option++)
        if (option->val && strcmp(option->keyword, "port") == 0)
            bad_port = option->val[strspn(option->val, "0123456789,")] != '\0';
    PQconninfoFree(options);
    return bad_port ? malformed(err, "has a port that is not a number") : 0;
}

static void ignore_notice(void *arg, const char *message)
{
}

PGconn *pg_url_connect(const char *url, struct error *err)
{
    const char *keywords[countof(defaults) + 3] = {0}, *values[countof(defaults) + 3] = {0};
    size_t count = 0;

    for (size_t i = 0; i < countof(defaults); i++) {
        if (defaults[i].variable && getenv(defaults[i].variable))
            continue;
        keywords[count] = defaults[i].keyword;
        values[count++] = defaults[i].value;
    }
    /* Of two values, the later one counts. */
    keywords[count] = "dbname";
    values[count++] = url;
    keywords[count] = "client_encoding";
    values[count] = "UTF8";
    PGconn *conn = PQconnectdbParams(keywords, values, true);
    if (PQstatus(conn) == CONNECTION_OK && PQsetnonblocking(conn, true) == 0) {
        PQsetNoticeProcessor(conn, ignore_notice, NULL);
        return conn;
    }
    pg_unavailable(err, "cannot connect to the database", PQerrorMessage(conn));
    PQfinish(conn);
    return NULL;
}
