#include "storage/tables/journal.h"

#include "base/mem.h"
#include "server/journal/turns.h"
#include "storage/db.h"
#include "storage/index/outlines.h"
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

static int visit_rows(struct db *db, struct stmt *stmt, event_visitor *visit, void *arg,
                      struct error *err)
{
    int more;

    while ((more = db_step(db, stmt, err)) > 0) {
        struct stored_event event = {
            .run = db_text(stmt, 0),
            .seq = db_int64(stmt, 1),
            .type = db_text(stmt, 2),
            .at = db_int64(stmt, 3),
            .hash = db_text(stmt, 4),
            .data = db_text(stmt, 5),
        };
        event.data_len = db_size(stmt, 5);
        int verdict = visit(arg, &event, err);
        if (verdict)
            return verdict < 0 ? -1 : 0;
    }
    return more;
}

int journal_read(struct db *db, const char *run, int64_t after, event_visitor *visit, void *arg,
                 struct error *err)
{
    scoped_stmt struct stmt *stmt = db_scan(
        db, err, "SELECT " EVENT_COLUMNS " FROM events WHERE run = ? AND seq > ? ORDER BY seq",
        "si", run, after);

    return visit_rows(db, stmt, visit, arg, err);
}

static int read_one(struct db *db, const char *run, int64_t after, event_visitor *visit, void *arg,
                    struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT " EVENT_COLUMNS " FROM events WHERE run = ? AND seq > ? ORDER BY seq LIMIT 1", "si",
        run, after);

    return visit_rows(db, stmt, visit, arg, err);
}

int journal_read_times(struct db *db, const char *run, event_visitor *visit, void *arg,
                       struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_scan(db, err, "SELECT '', 0, type, at, '', 0, '' FROM events WHERE run = ? ORDER BY seq",
                "s", run);

    return visit_rows(db, stmt, visit, arg, err);
}

struct reference {
    bool is_there;
    struct turn_name turn; /* Empty if the run refers to none. */
    int64_t steps;
};

/* Whatever is wrong with the event is for the fold to find. */
static int read_reference(void *arg, const struct stored_event *event, struct error *err)
{
    struct reference *reference = arg;
    struct json data;

    reference->is_there = true;
    if (json_parse_wrapped(event->data, event->data_len, &data, IGNORE_ERROR) < 0)
        return 1;
    struct json named = json_get(data, "earlier_turn");
    json_copy(json_get(named, "of"), reference->turn.run, ID_SIZE);
    json_copy(json_get(named, "head"), reference->turn.head, DIGEST_SIZE);
    reference->steps = json_int(json_get(data, "earlier_steps"), 0);
    return 1;
}

int journal_list_turns(struct db *db, const char *run, struct turn_name **turns, int *count,
                       struct error *err)
{
    *turns = NULL;
    *count = 0;
    snprintf(array_push(*turns, *count)->run, ID_SIZE, "%s", run);
    /* Each turn has a step, so damage cannot lead in a circle. */
    for (int64_t steps = INT64_MAX;;) {
        const struct turn_name *last = &(*turns)[*count - 1];
        struct reference reference = {0};
        if (read_one(db, last->run, 0, read_reference, &reference, err) < 0)
            return -1;
        if (!reference.is_there && *count > 1) {
            error_set(err, ERR_NOT_FOUND, "not_found", "%s has no events", last->run);
            return turn_damaged(run, err);
        }
        if (!*reference.turn.run || reference.steps >= steps)
            return 0;
        steps = reference.steps;
        *array_push(*turns, *count) = reference.turn;
    }
}

enum detail {
    WHOLE,
    OUTLINED,
    LEAN,
};

struct restorer {
    struct db *db;
    struct record *record;
};

static int restore_outline(void *record, const struct stored_event *outline, size_t size,
                           struct error *err)
{
    record_restore_outline(record, outline, size);
    return 1;
}

static int restore_one(void *record, const struct stored_event *event, struct error *err)
{
    return record_restore(record, event, err) < 0 ? -1 : 1;
}

/* An event comes without its data if it has an outline. One that is damaged is done without. */
static int restore_outlined(void *arg, const struct stored_event *event, struct error *err)
{
    const struct restorer *restorer = arg;
    struct record *record = restorer->record;

    if (event->data_len || event->seq != record->event_count + 1)
        return record_restore(record, event, err);
    outlines_read(restorer->db, record->id, event->seq - 1, true, restore_outline, record,
                  IGNORE_ERROR);
    return record->event_count == event->seq
               ? 0
               : read_one(restorer->db, record->id, event->seq - 1, restore_one, record, err);
}

static int read_events(struct db *db, struct record *record, enum detail detail, struct error *err)
{
    record->lean = detail == LEAN;
    if (detail != OUTLINED)
        return journal_read(db, record->id, 0, record_restore, record, err);
    scoped_stmt struct stmt *stmt =
        db_scan(db, err,
                "SELECT e.run, e.seq, type, at, e.hash, CASE WHEN size != 0 AND type = ?2 THEN '' "
                "ELSE e.data END "
                "FROM " EVENTS_AND_OUTLINES " WHERE e.run = ?1 ORDER BY e.seq",
                "ss", record->id, event_type_names[EVENT_CALL_FINISHED]);
    return visit_rows(db, stmt, restore_outlined, &(struct restorer){db, record}, err);
}

/* Takes `earlier`. */
static struct record *load_turn(struct db *db, struct record *earlier, const char *id,
                                enum detail detail, struct error *err)
{
    struct record *record = turn_after(earlier, id, err);

    if (!record)
        return NULL;
    if (read_events(db, record, detail, err) == 0) {
        if (record->event_count)
            return record;
        error_set(err, ERR_NOT_FOUND, "not_found", "there is no run %.80s", id);
    }
    record_free(record);
    return NULL;
}

static struct record *load(struct db *db, const char *id, enum detail detail, struct error *err)
{
    scoped_free struct turn_name *turns = NULL;
    struct record *earlier = NULL;
    int count;

    if (journal_list_turns(db, id, &turns, &count, err) < 0)
        return NULL;
    for (const struct turn_name *turn = turns + count - 1; turn > turns; turn--) {
        earlier = load_turn(db, earlier, turn->run, detail, err);
        if ((earlier ? turn_check_head(id, turn->run, record_head(earlier), turn->head, err)
                     : turn_damaged(id, err)) < 0) {
            record_free(earlier);
            return NULL;
        }
    }
    return load_turn(db, earlier, id, detail, err);
}

struct record *journal_load(struct db *db, const char *id, struct error *err)
{
    return load(db, id, WHOLE, err);
}

struct record *journal_load_outlined(struct db *db, const char *id, struct record *loaded,
                                     struct error *err)
{
    if (!loaded)
        return load(db, id, OUTLINED, err);
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT 1 FROM events WHERE run = ? AND seq = ? AND hash = ?", "sis", id,
                 loaded->event_count, record_head(loaded));
    int found = db_step(db, stmt, err);

    if (found > 0)
        return loaded;
    record_free(loaded);
    return found < 0 ? NULL : load(db, id, OUTLINED, err);
}

struct record *journal_load_lean(struct db *db, const char *id, struct error *err)
{
    return load(db, id, LEAN, err);
}

int journal_add_seal(struct db *db, const char *run, const struct seal *seal, struct error *err)
{
    return db_run(db, err, "INSERT INTO seals VALUES (?, ?, ?) ON CONFLICT DO NOTHING", "sss", run,
                  seal->public_key, seal->signature);
}

int journal_read_seals(struct db *db, const char *run, struct seal **seals, size_t *count,
                       struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT public_key, signature FROM seals WHERE run = ? ORDER BY public_key", "s",
        run);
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

int journal_has_event(struct db *db, const char *run, const char *type, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err, "SELECT 1 FROM events WHERE run = ? AND type = ? LIMIT 1", "ss", run, type);

    return db_step(db, stmt, err);
}
