#include "storage/drivers/dialect.h"

#include "base/buf.h"
#include "base/mem.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>
#include <sys/param.h>

/* What DIALECT() puts before each of its texts, and after both. */
enum {
    SQLITE_TEXT = 1,
    POSTGRES_TEXT,
    BOTH,
};

static char *without(const char *sql, char unwanted)
{
    struct buf out = {0};

    for (bool skipping = false; *sql; sql++) {
        if (*sql >= SQLITE_TEXT && *sql <= BOTH)
            skipping = *sql == unwanted;
        else if (!skipping)
            buf_putc(&out, *sql);
    }
    return buf_take(&out);
}

char *dialect_sqlite(const char *sql)
{
    return without(sql, POSTGRES_TEXT);
}

/* Past the string, quoted name or comment that begins at `at`; or else past that byte. */
static const char *token_end(const char *at)
{
    static const char *const pairs[][2] = {{"'", "'"}, {"\"", "\""}, {"--", "\n"}, {"/*", "*/"}};

    for (size_t i = 0; i < countof(pairs); i++) {
        size_t len = strlen(pairs[i][0]);
        if (strncmp(at, pairs[i][0], len) != 0)
            continue;
        const char *end = strstr(at + len, pairs[i][1]);
        return end ? end + strlen(pairs[i][1]) : at + strlen(at);
    }
    return at + 1;
}

char *dialect_postgres(const char *sql, int *parameters)
{
    scoped_free char *text = without(sql, SQLITE_TEXT);
    struct buf out = {0};

    *parameters = 0;
    for (const char *at = text, *end; *at; at = end) {
        end = token_end(at);
        if (*at != '?') {
            buf_add(&out, at, (size_t)(end - at));
            continue;
        }
        /* As in SQLite, one with no number follows the highest so far. */
        int number = isdigit((unsigned char)*end) ? 0 : *parameters + 1;
        while (isdigit((unsigned char)*end))
            number = number * 10 + *end++ - '0';
        *parameters = MAX(*parameters, number);
        /* The spaces keep it from becoming part of a word beside it. */
        buf_printf(&out, " $%d ", number);
    }
    return buf_take(&out);
}
