#include "storage/drivers/postgres/url.h"

#include "base/mem.h"
#include "storage/drivers/postgres/errors.h"

#include <string.h>

#define SPACES " \t\r\n"
#define OPTION_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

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

/* One that was read from a file often ends with a newline. */
static char *trimmed(const char *url)
{
    const char *start = url + strspn(url, SPACES);
    size_t len = strlen(start);

    while (len && strchr(SPACES, start[len - 1]))
        len--;
    return xmemdup(start, len);
}

static const char *fault_of_start(const char *url)
{
    if (strncmp(url, "postgresql://", 13) == 0 || strncmp(url, "postgres://", 11) == 0)
        return NULL;
    if (*url == '"' || *url == '\'')
        return "begins with a quotation mark";
    if (strncmp(url, "jdbc:", 5) == 0)
        return "is JDBC's; leave out \"jdbc:\"";
    if (strncmp(url, "postgresql+", 11) == 0)
        return "names a driver, as SQLAlchemy's do; leave out the + and that name";
    return "does not begin with postgresql://";
}

/* libpq's own message may quote the password. What follows `password=` may be a part of it too. */
static int refuse_unparsed(const char *url, struct error *err)
{
    for (const char *at = strchr(url, '?'); at; at = strchr(at, '&')) {
        scoped_free char *name = xmemdup(at + 1, strcspn(at + 1, "=&"));
        scoped_free char *alone = xprintf("postgresql://?%s=", name);
        if (strcasestr(name, "password") || name[strspn(name, OPTION_CHARACTERS)])
            break;
        PQconninfoOption *options = PQconninfoParse(alone, NULL);
        at += 1 + strlen(name);
        if (!options && *at == '=' && strcmp(name, "ssl") != 0) {
            scoped_free char *why =
                xprintf("has the option %.40s, which libpq does not know", name);
            return malformed(err, why);
        }
        PQconninfoFree(options);
    }
    return malformed(err, "is malformed, or has an option that libpq does not know");
}

int pg_url_check(const char *given, struct error *err)
{
    scoped_free char *url = trimmed(given);
    const char *fault = fault_of_start(url);

    if (fault)
        return malformed(err, fault);
    const char *rest = strchr(url, '/') + 2, *at = strrchr(rest, '@');
    if (at && at != rest + strcspn(rest, "@/?"))
        return malformed(err, "has an @ that does not end the user and password");
    PQconninfoOption *options = PQconninfoParse(url, NULL);
    if (!options)
        return refuse_unparsed(url, err);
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

PGconn *pg_url_connect(const char *given, struct error *err)
{
    scoped_free char *url = trimmed(given);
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
