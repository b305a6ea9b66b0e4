#include "storage/index/outlines.h"

#include "storage/db.h"
#include "storage/index/turns.h"

#include <string.h>
#include <sys/param.h>

static bool make_outline(const struct stored_event *event, struct buf *data, char hash[DIGEST_SIZE])
{
    struct stored_event outline = *event;

    if (!outline_write(data, event))
        return false;
    outline.data = data->data;
    outline.data_len = data->len;
    event_hash(event->hash, &outline, hash);
    return true;
}

int outlines_add(struct db *db, const struct stored_event *event, struct error *err)
{
    scoped_buf struct buf data = {0};
    char hash[DIGEST_SIZE];

    if (!make_outline(event, &data, hash))
        return 0;
    return db_run(db, err, "INSERT INTO outlines VALUES (?, ?, ?, ?, ?)", "siisj", event->run,
                  event->seq, (int64_t)event->data_len, hash, json_of(&data));
}

int outlines_agree(struct db *db, const struct stored_event *event, struct error *err)
{
    scoped_buf struct buf data = {0};
    char hash[DIGEST_SIZE];
    bool needed = make_outline(event, &data, hash);
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT size, hash, data FROM outlines WHERE run = ? AND seq = ?", "si",
                 event->run, event->seq);
    int found = db_step(db, stmt, err);

    if (found <= 0 || !needed)
        return found < 0 ? -1 : found == needed;
    return db_int64(stmt, 0) == (int64_t)event->data_len && strcmp(db_text(stmt, 1), hash) == 0 &&
           db_size(stmt, 2) == data.len && memcmp(db_text(stmt, 2), data.data, data.len) == 0;
}

/* An outline's hash follows its event's as an event's follows the one before. */
#define SELECT_OUTLINES                                                                            \
    "SELECT e.seq, type, at, e.hash, coalesce(o.data, e.data), o.size, coalesce(o.hash, e.hash), " \
    "CASE WHEN o.size != 0 THEN e.hash WHEN e.seq = ?2 + 1 THEN "                                  \
    "(SELECT hash FROM events WHERE run = ?1 AND seq = ?2) END "                                   \
    "FROM " EVENTS_AND_OUTLINES " WHERE e.run = ?1 AND e.seq > ?2 ORDER BY e.seq"

/* Takes the statement. */
static int visit_outlines(struct db *db, struct stmt *query, const char *run, int64_t after,
                          bool checked, outline_visitor *visit, void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = query;
    char hash[DIGEST_SIZE], previous[DIGEST_SIZE] = "";
    int status;

    while ((status = db_step(db, stmt, err)) > 0) {
        struct stored_event event = {run,
                                     db_int64(stmt, 0),
                                     db_text(stmt, 1),
                                     db_int64(stmt, 2),
                                     db_text(stmt, 3),
                                     .data = db_text(stmt, 4)};
        size_t size = (size_t)db_int64(stmt, 5);
        event.data_len = db_size(stmt, 4);
        if (checked && event.seq != ++after)
            return event_damaged(run, after, "is missing", err);
        if (!outline_valid((struct json){event.data, event.data_len}))
            return event_damaged(run, event.seq, "is not a JSON object", err);
        const char *before = *db_text(stmt, 7) ? db_text(stmt, 7) : previous;
        if (checked && strcmp(event_hash(before, &event, hash), db_text(stmt, 6)) != 0)
            return event_damaged(run, event.seq, EVENT_CHANGED, err);
        *stpncpy(previous, event.hash, DIGEST_SIZE - 1) = '\0';
        status = visit(arg, &event, size ? size : event.data_len, err);
        if (status != 0)
            break;
    }
    return status;
}

int outlines_read(struct db *db, const char *run, int64_t after, bool checked,
                  outline_visitor *visit, void *arg, struct error *err)
{
    return visit_outlines(db, db_scan(db, err, SELECT_OUTLINES, "si", run, after), run, after,
                          checked, visit, arg, err);
}

int outlines_take(void *arg, const struct stored_event *stored, size_t size, struct error *err)
{
    struct journal_event *event = arg;
    int type = event_type_of(stored->type);

    if (type < 0 || format_stated((struct json){stored->data, stored->data_len}) > NEWEST_FORMAT)
        return format_too_new(stored->run, stored->seq, err);
    event->type = (enum event_type)type;
    event->at = stored->at;
    event->data = (struct json){xmemdup(stored->data, stored->data_len), stored->data_len};
    memcpy(event->hash, stored->hash, strnlen(stored->hash, DIGEST_SIZE - 1));
    return 1;
}

int outlines_get(struct db *db, const char *run, int64_t seq, struct journal_event *event,
                 struct error *err)
{
    *event = (struct journal_event){0};
    int found =
        visit_outlines(db, db_query(db, err, SELECT_OUTLINES " LIMIT 1", "si", run, seq - 1), run,
                       seq - 1, true, outlines_take, event, err);
    if (found == 0)
        return event_damaged(run, seq, "is missing", err);
    return found < 0 ? -1 : 0;
}

#define ITS_OUTLINE LOOK_UP("outlines", "o", "o.run = t.run AND o.seq = ?2")
#define ITS_EVENT LOOK_UP("events", "e", "e.run = t.run AND e.seq = ?2")

static int read_range(struct db *db, const char *run, const struct large_value *value, size_t from,
                      size_t len, struct buf *out, struct error *err)
{
    /* A placeholder does not say which turn it is from. Any whose outline has it has the value. */
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 WITH_TURNS "SELECT e.rowid FROM turns t" ITS_OUTLINE ITS_EVENT "WHERE " STRPOS
                            "(o.data, ?3) > 0 LIMIT 1",
                 "sij", run, (int64_t)value->seq, value->placeholder);
    int found = db_step(db, stmt, err);

    if (found == 0)
        return event_damaged(run, (int64_t)value->seq, "is missing", err);
    if (found > 0)
        found = db_read_range(db, "events", "data", db_int64(stmt, 0), value->offset + from, len,
                              out, err);
    return found == 0 ? event_damaged(run, (int64_t)value->seq, EVENT_CHANGED, err) : found;
}

/* Appends up to `len` more bytes of the value. */
static int read_value(struct db *db, const char *run, const struct large_value *value, size_t len,
                      struct expansion *expansion, struct buf *piece, struct error *err)
{
    char digest[DIGEST_SIZE];

    len = MIN(len, value->size - expansion->value_at);
    if (read_range(db, run, value, expansion->value_at, len, piece, err) < 0)
        return -1;
    if (!expansion->hash)
        expansion->hash = sha256_new();
    sha256_add(expansion->hash, piece->data + piece->len - len, len);
    expansion->value_at += len;
    if (expansion->value_at < value->size)
        return 0;
    sha256_end(expansion->hash, digest);
    sha256_free(expansion->hash);
    expansion->hash = NULL;
    expansion->value_at = 0;
    expansion->at += value->placeholder.len;
    return strcmp(digest, value->digest) == 0
               ? 0
               : event_damaged(run, (int64_t)value->seq, EVENT_CHANGED, err);
}

/* With a `limit`, all at once, and larger values stay as placeholders. */
static int expand(struct db *db, const char *run, struct expansion *expansion, size_t limit,
                  struct buf *piece, struct error *err)
{
    struct buf *text = &expansion->text;
    struct large_value value;

    while (expansion->at < text->len && (limit || piece->len < EXPANSION_PIECE)) {
        struct json rest = {text->data + expansion->at, text->len - expansion->at};
        bool found = outline_find(rest, &value);
        size_t plain = found ? (size_t)(value.placeholder.text - rest.text) : rest.len;
        if (found && limit && value.size > limit)
            plain += value.placeholder.len;
        buf_add(piece, rest.text, plain);
        expansion->at += plain;
        if (!found || plain)
            continue;
        /* SQLite reaches an offset by walking every page before it, and PostgreSQL reads the whole
         * event each time, so deep reads are larger. A client that stalls early holds little. */
        size_t most = db_is_shared(db) ? MAX(value.size / 32, MIB) : MIB;
        size_t len = MIN(MAX((value.offset + expansion->value_at) / 8, EXPANSION_PIECE), most);
        if (read_value(db, run, &value, limit ? limit : len, expansion, piece, err) < 0)
            return -1;
    }
    return expansion->at < text->len;
}

int expansion_read(struct db *db, const char *run, struct expansion *expansion, struct buf *piece,
                   struct error *err)
{
    int left = expand(db, run, expansion, 0, piece, err);

    /* The last byte tells base/json/write.h whether a comma is due. */
    if (left == 0 && expansion->at) {
        char last = expansion->text.data[expansion->at - 1];
        buf_free(&expansion->text);
        buf_putc(&expansion->text, last);
        expansion->at = 1;
    }
    return left;
}

void expansion_free(struct expansion *expansion)
{
    buf_free(&expansion->text);
    sha256_free(expansion->hash);
    *expansion = (struct expansion){0};
}

int outlines_expand(struct db *db, const char *run, struct buf *text, size_t limit,
                    struct error *err)
{
    struct expansion expansion = {*text};

    *text = (struct buf){0};
    int status = expand(db, run, &expansion, limit, text, err);
    if (status == 0 && text->len != expansion.text.len && !outline_valid(json_of(text)))
        status = error_set(err, ERR_CONFLICT, "journal_damaged", "the index of %s is damaged", run);
    expansion_free(&expansion);
    return status;
}
