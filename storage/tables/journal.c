#include "storage/tables/journal.h"

#include "base/mem.h"
#include "storage/db.h"
#include "storage/tables/outlines.h"
#include "storage/tables/removal.h"

#include <stdio.h>

#define EVENT_COLUMNS "run, seq, type, at, hash, data"

int journal_append(struct db *db, const struct stored_event *event, struct error *err)
{
    struct json data = {event->data, event->data_len};

    if (removal_note_blobs(db, event->run, event->type, data, err) < 0 ||
        outlines_add(db, event, err) < 0)
        return -1;
    return db_run(db, err,
                  "INSERT INTO events (" EVENT_COLUMNS ", in_ledger) VALUES (?, ?, ?, ?, ?, ?, 0)",
                  "sisisj", event->run, event->seq, event->type, event->at, event->hash, data);
}

static int visit_rows(struct db *db, sqlite3_stmt *stmt, event_visitor *visit, void *arg,
                      struct error *err)
{
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        struct stored_event event = {
            .run = db_text(stmt, 0),
            .seq = sqlite3_column_int64(stmt, 1),
            .type = db_text(stmt, 2),
            .at = sqlite3_column_int64(stmt, 3),
            .hash = db_text(stmt, 4),
            .data = db_text(stmt, 5),
        };
        event.data_len = (size_t)sqlite3_column_bytes(stmt, 5);
        int verdict = visit(arg, &event, err);
        if (verdict)
            return verdict < 0 ? -1 : 0;
    }
    return more;
}

int journal_read(struct db *db, const char *run, int64_t after, event_visitor *visit, void *arg,
                 struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt = db_query(
        db, err, "SELECT " EVENT_COLUMNS " FROM events WHERE run = ? AND seq > ? ORDER BY seq",
        "si", run, after);

    return visit_rows(db, stmt, visit, arg, err);
}

int journal_read_times(struct db *db, const char *run, event_visitor *visit, void *arg,
                       struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt = db_query(
        db, err, "SELECT '', 0, type, at, '', 0, '' FROM events WHERE run = ? ORDER BY seq", "s",
        run);

    return visit_rows(db, stmt, visit, arg, err);
}

static struct record *load(struct db *db, const char *id, bool lean, struct error *err)
{
    struct record *record = record_new(id);

    record->lean = lean;
    if (journal_read(db, id, 0, record_restore, record, err) == 0) {
        if (record->event_count)
            return record;
        error_set(err, ERR_NOT_FOUND, "not_found", "there is no run %.80s", id);
    }
    record_free(record);
    return NULL;
}

struct record *journal_load(struct db *db, const char *id, struct error *err)
{
    return load(db, id, false, err);
}

struct record *journal_load_lean(struct db *db, const char *id, struct error *err)
{
    return load(db, id, true, err);
}

int journal_add_seal(struct db *db, const char *run, const struct seal *seal, struct error *err)
{
    return db_run(db, err, "INSERT OR IGNORE INTO seals VALUES (?, ?, ?)", "sss", run,
                  seal->public_key, seal->signature);
}

int journal_read_seals(struct db *db, const char *run, struct seal **seals, size_t *count,
                       struct error *err)
{
    scoped_stmt sqlite3_stmt *stmt =
        db_query(db, err, "SELECT public_key, signature FROM seals WHERE run = ?", "s", run);
    int more;

    *seals = NULL;
    *count = 0;
    while ((more = db_step(db, stmt, err)) > 0) {
        struct seal *seal = array_push(*seals, *count);
        snprintf(seal->public_key, sizeof(seal->public_key), "%s", db_text(stmt, 0));
        snprintf(seal->signature, sizeof(seal->signature), "%s", db_text(stmt, 1));
    }
    return more;
}
