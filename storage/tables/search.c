#include "storage/tables/search.h"

#include "storage/db.h"

#include <string.h>

#define MAX_QUERY 512
#define OF_RUN "(SELECT number FROM runs WHERE id = ?1)"

int search_set_request(struct db *db, const char *run, const char *text, struct error *err)
{
    return db_run(db, err, "INSERT INTO run_search (rowid, request) VALUES (" OF_RUN ", ?2)", "ss",
                  run, text);
}

int search_set_outcome(struct db *db, const char *run, const char *text, struct error *err)
{
    return db_run(db, err, "UPDATE run_search SET outcome = ?2 WHERE rowid = " OF_RUN, "ss", run,
                  text);
}

int search_refresh_findings(struct db *db, const char *run, struct error *err)
{
    return db_run(
        db, err,
        "UPDATE run_search SET findings = "
        "(SELECT group_concat(text, char(10)) FROM findings WHERE run = ?1) WHERE rowid = " OF_RUN,
        "s", run);
}

char *search_query(const char *words, struct error *err)
{
    struct buf query = {0};
    bool in_phrase = false;

    if (strlen(words) > MAX_QUERY) {
        error_field(err, "invalid_parameter", "", "search", "is longer than %d bytes", MAX_QUERY);
        return NULL;
    }
    /* FTS5 ignores an empty string, unless it is all there is: then nothing matches. */
    buf_putc(&query, '"');
    for (const char *at = words; *at; at++) {
        in_phrase ^= *at == '"';
        if (*at == '"' || (*at == ' ' && !in_phrase))
            buf_puts(&query, "\" \"");
        else
            buf_putc(&query, *at);
    }
    buf_putc(&query, '"');
    return buf_take(&query);
}
