#include "storage/index/search.h"

#include "base/text.h"
#include "storage/db.h"
#include "storage/index/stems.h"

#include <string.h>

#define MAX_QUERY 512
#define WIDE_SPACE "\u3000"
#define OF_RUN "(SELECT number FROM runs WHERE id = ?1)"

#define WORDS DIALECT("searchable(?2)", "?2")

/* Runs `sql` with `id`, and with `text` for WORDS. */
static int store_words(struct db *db, const char *sql, const char *id, const char *text,
                       struct error *err)
{
    scoped_buf struct buf stems = {0};

    if (!db_is_shared(db))
        return db_run(db, err, sql, "ss", id, text);
    buf_putc(&stems, ' ');
    return stems_add(&stems, text, strlen(text), ' ', err) < 0
               ? -1
               : db_run(db, err, sql, "ss", id, stems.data);
}

int search_set_request(struct db *db, const char *run, const char *text, struct error *err)
{
    return store_words(db, "INSERT INTO run_search (rowid, request) VALUES (" OF_RUN ", " WORDS ")",
                       run, text, err);
}

int search_set_outcome(struct db *db, const char *run, const char *text, struct error *err)
{
    return store_words(db, "UPDATE run_search SET outcome = " WORDS " WHERE rowid = " OF_RUN, run,
                       text, err);
}

int search_add_finding(struct db *db, const char *id, const char *text, struct error *err)
{
    /* In SQLite, a trigger has done it. */
    if (!db_is_shared(db))
        return 0;
    return store_words(db,
                       "INSERT INTO finding_search SELECT ?2, number FROM findings WHERE id = ?1 "
                       "ON CONFLICT DO NOTHING",
                       id, text, err);
}

#define WORDS_OF_FINDINGS                                                                    \
    DIALECT("SELECT searchable(group_concat(text, char(10))) FROM findings WHERE run = ?1",  \
            "SELECT concat(string_agg(rtrim((SELECT text FROM finding_search WHERE rowid = " \
            "number)), '' ORDER BY number), ' ') FROM findings WHERE run = ?1")

int search_refresh_findings(struct db *db, const char *run, struct error *err)
{
    return db_run(db, err,
                  "UPDATE run_search SET findings = (" WORDS_OF_FINDINGS ") WHERE rowid = " OF_RUN,
                  "s", run);
}

/* As one string of FTS5, whose words must then stand in a row. */
static void add_string(struct buf *query, const char *term, size_t len)
{
    size_t start = query->len + strlen("\"");

    buf_putc(query, '"');
    text_add_searchable(query, term, len);
    for (size_t i = start; i < query->len; i++)
        if (query->data[i] == '"')
            query->data[i] = ' ';
    buf_puts(query, "\" ");
}

static int add_term(struct db *db, struct buf *query, const char *term, size_t len,
                    struct error *err)
{
    if (!db_is_shared(db)) {
        add_string(query, term, len);
        return 0;
    }
    /* See phrases() in the schema. */
    if (stems_add(query, term, len, '+', err) < 0)
        return -1;
    if (query->len)
        query->data[query->len - 1] = ' ';
    return 0;
}

char *search_query(struct db *db, const char *words, struct error *err)
{
    scoped_buf struct buf query = {0};
    bool in_phrase = false;
    const char *term = words;

    if (strlen(words) > MAX_QUERY) {
        error_field(err, "invalid_parameter", "", "search", "is longer than %d bytes", MAX_QUERY);
        return NULL;
    }
    /* A term without a word is ignored, unless it is all there is: then nothing matches. */
    for (const char *at = words; *at; at++) {
        bool is_wide = strncmp(at, WIDE_SPACE, strlen(WIDE_SPACE)) == 0;
        in_phrase ^= *at == '"';
        if (*at != '"' && (in_phrase || (*at != ' ' && !is_wide)))
            continue;
        if (add_term(db, &query, term, (size_t)(at - term), err) < 0)
            return NULL;
        term = at + (is_wide ? strlen(WIDE_SPACE) : 1);
    }
    return add_term(db, &query, term, strlen(term), err) < 0 ? NULL : buf_take(&query);
}
