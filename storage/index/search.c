#include "storage/index/search.h"

#include "base/text.h"
#include "storage/db.h"

#include <string.h>

#define MAX_QUERY 512
#define WIDE_SPACE "\u3000"
#define OF_RUN "(SELECT number FROM runs WHERE id = ?1)"

int search_set_request(struct db *db, const char *run, const char *text, struct error *err)
{
    return db_run(db, err,
                  "INSERT INTO run_search (rowid, request) VALUES (" OF_RUN ", searchable(?2))",
                  "ss", run, text);
}

int search_set_outcome(struct db *db, const char *run, const char *text, struct error *err)
{
    return db_run(db, err, "UPDATE run_search SET outcome = searchable(?2) WHERE rowid = " OF_RUN,
                  "ss", run, text);
}

int search_refresh_findings(struct db *db, const char *run, struct error *err)
{
    return db_run(db, err,
                  "UPDATE run_search SET findings = "
                  "(SELECT searchable(group_concat(text, char(10))) FROM findings WHERE run = ?1) "
                  "WHERE rowid = " OF_RUN,
                  "s", run);
}

/* As one string of FTS5, whose words must then stand in a row. */
static void add_term(struct buf *query, const char *term, size_t len)
{
    size_t start = query->len + strlen("\"");

    buf_putc(query, '"');
    text_add_searchable(query, term, len);
    for (size_t i = start; i < query->len; i++)
        if (query->data[i] == '"')
            query->data[i] = ' ';
    buf_puts(query, "\" ");
}

char *search_query(const char *words, struct error *err)
{
    struct buf query = {0};
    bool in_phrase = false;
    const char *term = words;

    if (strlen(words) > MAX_QUERY) {
        error_field(err, "invalid_parameter", "", "search", "is longer than %d bytes", MAX_QUERY);
        return NULL;
    }
    /* FTS5 ignores an empty string, unless it is all there is: then nothing matches. */
    for (const char *at = words; *at; at++) {
        bool is_wide = strncmp(at, WIDE_SPACE, strlen(WIDE_SPACE)) == 0;
        in_phrase ^= *at == '"';
        if (*at != '"' && (in_phrase || (*at != ' ' && !is_wide)))
            continue;
        add_term(&query, term, (size_t)(at - term));
        term = at + (is_wide ? strlen(WIDE_SPACE) : 1);
    }
    add_term(&query, term, strlen(term));
    return buf_take(&query);
}
