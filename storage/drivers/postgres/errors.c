#include "storage/drivers/postgres/errors.h"

#include "base/buf.h"
#include "base/mem.h"

#include <ctype.h>
#include <string.h>

#define UNAVAILABLE ERR_UNAVAILABLE, "database_unavailable"
#define POOLER "the database's session has changed, as it does behind a pooler in transaction mode"

/* By SQLSTATE, or the start of one. The first that fits counts. */
static const struct meaning {
    const char *state;
    enum error_kind kind;
    const char *code, *text;
    bool ends_connection;
} meanings[] = {
    /* Raised in storage/migrations/postgres/. */
    {"RP001", ERR_UNAVAILABLE, "deposed", "this server may commit no more"},
    {"RP002", ERR_UNAVAILABLE, "not_held", "this server does not hold the project"},
    {"RP003", ERR_CONFLICT, "data_too_new", "the database is a newer Reprise's"},
    {"RP004", ERR_CONFLICT, "data_damaged", "the database holds only a part of a data directory"},
    {"53100", ERR_DISK_FULL, "disk_full", "the database's disk is full; free some space"},
    {"22021", ERR_INVALID, "invalid_utf8", "a text is not UTF-8, or has a NUL"},
    {"54000", ERR_TOO_LARGE, "too_large", "a value is too large for the database"},
    {"42501", ERR_INTERNAL, "storage_error",
     "the database's user lacks a right; make it the owner of the database"},
    {"40", UNAVAILABLE, "the transaction conflicted with another; try again"},
    {"53", UNAVAILABLE, "the database is short of resources"},
    {"55P03", UNAVAILABLE, "the database gave up waiting for a lock"},
    {"57", UNAVAILABLE, "the database interrupted the work"},
    /* Connecting again finds the primary. */
    {"25006", UNAVAILABLE, "the database is read-only", true},
    {"08", UNAVAILABLE, "the connection to the database failed", true},
    {"26000", UNAVAILABLE, POOLER, true},
    {"42P05", UNAVAILABLE, POOLER, true},
    {"", ERR_INTERNAL, "storage_error", "the database failed"},
};

int pg_unavailable(struct error *err, const char *what, const char *cause)
{
    scoped_buf struct buf line = {0};

    for (const char *at = cause; *at; at++)
        if (!isspace((unsigned char)*at))
            buf_putc(&line, *at);
        else if (at[1] && !isspace((unsigned char)at[1]))
            buf_putc(&line, ' ');
    return error_set(err, UNAVAILABLE, "%s: %s", what, buf_str(&line));
}

bool pg_error(const PGresult *result, struct error *err)
{
    const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    const char *severity = PQresultErrorField(result, PG_DIAG_SEVERITY_NONLOCALIZED);
    /* Without the detail, which quotes rows. */
    const char *message = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);
    const struct meaning *meaning = meanings;

    /* It is libpq's own, or the backend's last word. */
    if (!state || !severity || !message || strcmp(severity, "ERROR") != 0) {
        pg_unavailable(err, "the connection to the database was lost",
                       message ? message : PQresultErrorMessage(result));
        return true;
    }
    while (strncmp(state, meaning->state, strlen(meaning->state)) != 0)
        meaning++;
    error_set(err, meaning->kind, meaning->code, "%s: %s", meaning->text, message);
    return meaning->ends_connection;
}

/* libpq gives no SQLSTATE for a failure to connect. In another language, the database is taken to
 * be away until it has room. */
bool pg_is_crowded(const struct error *err)
{
    return strstr(err->message, "too many c") || strstr(err->message, "connection slots");
}
