#include "storage/index/turns.h"

#include "base/mem.h"
#include "server/journal/turns.h"
#include "storage/db.h"

#include <stdio.h>
#include <string.h>

struct turn_rows {
    struct earlier_turns earlier;
    char skip[ID_SIZE];
};

struct turn_rows *turn_rows_new(const struct record *record)
{
    const struct earlier_turns *earlier = &record->earlier;

    if (!earlier->count)
        return NULL;
    struct turn_rows *rows = xnew(struct turn_rows, *earlier);
    rows->earlier.ranges = (struct event_range *)xmemdup(
        earlier->ranges, (size_t)earlier->range_count * sizeof(*earlier->ranges));
    /* As in a Fenwick tree: back by the lowest bit of the turn's number. */
    memcpy(rows->skip, turn_before(record, earlier->count & -earlier->count), ID_SIZE);
    return rows;
}

void turn_rows_free(struct turn_rows *rows)
{
    if (rows)
        free(rows->earlier.ranges);
    free(rows);
}

#define TURN_COLUMNS "run, earlier, head, skip, steps, calls, events, stored_events, bytes"
#define TURN_VALUES "(?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)"
#define RANGE_VALUES "(?1, ?2, ?3, ?4)"

/* For db_run() or db_query(). */
#define TURN_ARGUMENTS(run, rows)                                                               \
    "ssssiiiii", run, (rows)->earlier.run, (rows)->earlier.head, (rows)->skip,                  \
        (int64_t)(rows)->earlier.steps, (int64_t)(rows)->earlier.calls, (rows)->earlier.events, \
        (rows)->earlier.stored_events, (int64_t)(rows)->earlier.bytes
#define RANGE_ARGUMENTS(run, number, range) \
    "siii", run, number, (range)->seq + (range)->count - 1, (range)->count

int turn_rows_store(struct db *db, const char *run, const struct turn_rows *rows, struct error *err)
{
    if (!rows)
        return 0;
    int status =
        db_run(db, err, "INSERT INTO run_turns VALUES " TURN_VALUES, TURN_ARGUMENTS(run, rows));
    int64_t number = rows->earlier.events;

    for (int i = rows->earlier.range_count - 1; i >= 0 && status == 0; i--) {
        const struct event_range *range = &rows->earlier.ranges[i];
        status = db_run(db, err, "INSERT INTO run_earlier_events VALUES " RANGE_VALUES,
                        RANGE_ARGUMENTS(run, number, range));
        number -= range->count;
    }
    return status;
}

/* Returns whether each of the rows is stored; or -1. */
static int are_stored(struct db *db, const char *run, const struct turn_rows *rows,
                      struct error *err)
{
    scoped_stmt struct stmt *turn = db_query(
        db, err,
        "SELECT 1 WHERE " TURN_VALUES " = (SELECT " TURN_COLUMNS " FROM run_turns WHERE run = ?1)",
        TURN_ARGUMENTS(run, rows));
    int found = db_step(db, turn, err);
    int64_t number = rows->earlier.events;

    for (int i = rows->earlier.range_count - 1; i >= 0 && found > 0; i--) {
        const struct event_range *range = &rows->earlier.ranges[i];
        scoped_stmt struct stmt *stmt =
            db_query(db, err,
                     "SELECT 1 WHERE " RANGE_VALUES " = (SELECT run, number, seq, count "
                     "FROM run_earlier_events WHERE run = ?1 AND number = ?2)",
                     RANGE_ARGUMENTS(run, number, range));
        found = db_step(db, stmt, err);
        number -= range->count;
    }
    return found;
}

int turn_rows_agree(struct db *db, const char *run, const struct turn_rows *rows, struct error *err)
{
    int found = rows ? are_stored(db, run, rows, err) : 1;

    if (found <= 0)
        return found;
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT 1 WHERE ?2 = (SELECT count(*) FROM run_turns WHERE run = ?1) "
        "AND ?3 = (SELECT count(*) FROM run_earlier_events WHERE run = ?1)",
        "sii", run, (int64_t)(rows != NULL), (int64_t)(rows ? rows->earlier.range_count : 0));
    return db_step(db, stmt, err);
}

struct link {
    char run[ID_SIZE];
    struct turn_rows row;
};

/* A run without a row has nothing from earlier turns. */
static int read_link(struct db *db, const char *run, struct link *link, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT " TURN_COLUMNS " FROM run_turns WHERE run = ?", "s", run);
    struct earlier_turns *earlier = &link->row.earlier;
    int found = db_step(db, stmt, err);

    *link = (struct link){0};
    snprintf(link->run, ID_SIZE, "%s", run);
    if (found <= 0)
        return found;
    snprintf(earlier->run, ID_SIZE, "%s", db_text(stmt, 1));
    snprintf(earlier->head, DIGEST_SIZE, "%s", db_text(stmt, 2));
    snprintf(link->row.skip, ID_SIZE, "%s", db_text(stmt, 3));
    earlier->steps = db_int(stmt, 4) & 0xFFFF;
    earlier->calls = db_int(stmt, 5) & 0xFFFFFFF;
    earlier->events = db_int(stmt, 6) & 0xFFFFFFF;
    earlier->stored_events = db_int(stmt, 7) & 0xFFFFFFF;
    earlier->bytes = (size_t)(db_int(stmt, 8) & INT32_MAX);
    return 0;
}

int turns_get(struct db *db, const char *run, struct earlier_turns *earlier, struct error *err)
{
    struct link link;
    int status = read_link(db, run, &link, err);

    *earlier = link.row.earlier;
    return status;
}

static bool inherits(const struct link *link, enum turn_item item, int64_t number)
{
    const struct earlier_turns *earlier = &link->row.earlier;
    int64_t counts[] = {earlier->steps, earlier->calls, earlier->events};

    return number >= 1 && number <= counts[item];
}

/* Moves `link` to `run` if that too has the item from an earlier turn. Returns whether it did; or
 * -1. */
static int go_back(struct db *db, struct link *link, const char *run, enum turn_item item,
                   int64_t number, struct error *err)
{
    struct link before;

    if (read_link(db, run, &before, err) < 0)
        return -1;
    /* Each turn has a step, so a damaged index cannot lead in a circle. */
    if (!inherits(&before, item, number) || before.row.earlier.steps >= link->row.earlier.steps)
        return 0;
    *link = before;
    return 1;
}

static int check_earlier(struct db *db, const char *run, const struct earlier_turns *earlier,
                         struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT (SELECT hash FROM events WHERE run = ?1 ORDER BY seq DESC LIMIT 1), "
                 "(SELECT problem FROM unindexed WHERE run = ?1)",
                 "s", earlier->run);

    if (db_step(db, stmt, err) < 0)
        return -1;
    if (turn_check_head(run, earlier->run, db_text(stmt, 0), earlier->head, err) < 0)
        return -1;
    if (!*db_text(stmt, 1))
        return 0;
    error_set(err, ERR_CONFLICT, "journal_damaged", "%s", db_text(stmt, 1));
    return turn_damaged(run, err);
}

int turns_find(struct db *db, const char *run, enum turn_item item, int64_t number,
               struct turn *turn, struct error *err)
{
    struct link link;
    int moved = 1;

    *turn = (struct turn){0};
    snprintf(turn->run, ID_SIZE, "%s", run);
    if (read_link(db, run, &link, err) < 0)
        return -1;
    if (!inherits(&link, item, number))
        return 0;
    while (moved > 0) {
        moved = go_back(db, &link, link.row.skip, item, number, err);
        if (moved == 0)
            moved = go_back(db, &link, link.row.earlier.run, item, number, err);
    }
    memcpy(turn->run, link.row.earlier.run, ID_SIZE);
    memcpy(turn->next, link.run, ID_SIZE);
    turn->last_step = link.row.earlier.steps;
    return moved < 0 ? -1 : check_earlier(db, run, &link.row.earlier, err);
}

int turns_find_events(struct db *db, const char *run, int64_t number, struct turn *turn,
                      struct event_range *range, struct error *err)
{
    if (turns_find(db, run, TURN_EVENT, number, turn, err) < 0)
        return -1;
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT seq - (number - ?2), number - ?2 + 1, count FROM run_earlier_events "
                 "WHERE run = ?1 AND number >= ?2 ORDER BY number LIMIT 1",
                 "si", turn->next, number);
    int found = db_step(db, stmt, err);

    if (found < 0)
        return -1;
    if (!found || db_int64(stmt, 1) > db_int64(stmt, 2))
        return error_set(err, ERR_CONFLICT, "journal_damaged",
                         "the index of the earlier turns of %s is damaged", run);
    *range = (struct event_range){db_int(stmt, 0) & 0xFFFFFFF, db_int64(stmt, 1)};
    return 0;
}
