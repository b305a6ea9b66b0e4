#include "storage/index/steps.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/log.h"
#include "server/journal/turns.h"
#include "server/machine/machine.h"
#include "storage/db.h"
#include "storage/index/outlines.h"
#include "storage/index/turns.h"
#include "storage/tables/failures.h"
#include "storage/tables/journal.h"
#include "storage/tables/ledger.h"
#include "storage/tables/runs.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define SHORT_BYTES (512 * KIB)
#define BYTES_PER_EVENT 256 /* What an event costs to read, beside its data. */
#define EVENTS_PER_TRANSACTION 50000

enum writes {
    WRITES_NONE,
    WRITES_REQUESTED,
    WRITES_SENT,
};

/* The last three members are added to what is stored. */
struct step_row {
    int64_t number, first_call, calls, artifacts, writes;
    struct buf events;
};

struct call_row {
    struct call call;
    int64_t step;
};

struct step_rows {
    struct step_row **steps;
    struct call_row *calls;
    int64_t step_count, call_count;
    struct turn_rows *turns;
};

static struct step_row *row_of_step(struct step_rows *rows, struct map *seen,
                                    const struct record *record, int number)
{
    const struct step *step = number > record->earlier.steps ? record_step(record, number) : NULL;
    scoped_free char *name = xprintf("step %d", number);
    struct step_row *row = map_get(seen, name);

    if (row)
        return row;
    row = *array_push(rows->steps, rows->step_count) = xalloc(sizeof(*row));
    *row = (struct step_row){number, step ? step->first_call : -1, step ? step->call_count : 0};
    map_put(seen, name, row);
    return row;
}

struct step_rows *step_rows_new(const struct record *record, int64_t after)
{
    struct step_rows *rows = xalloc(sizeof(*rows));
    scoped_map struct map seen = {0};
    char name[16];

    rows->turns = after ? NULL : turn_rows_new(record);
    for (int64_t seq = after + 1; seq <= record->event_count; seq++) {
        const struct journal_event *event = &record->events[seq - 1];
        if (!event->step || event->type == EVENT_STEP_CLOCK ||
            (event->call && event->call <= record->earlier.calls))
            continue;
        struct step_row *row = row_of_step(rows, &seen, record, event->step);
        if (event->type == EVENT_STEP_FINISHED)
            row->artifacts = (int64_t)json_count(record_step(record, event->step)->artifacts);
        if (!event->call) {
            buf_printf(&row->events, " %" PRId64, seq);
            continue;
        }
        const struct call *call = record->calls[event->call - 1];
        if (event->type == EVENT_RUN_DECIDED && json_get(event->data, "comment").text)
            buf_printf(&row->events, " %" PRId64 ":%d", seq, event->call);
        row->writes = MAX(row->writes, call->sends   ? WRITES_SENT
                                       : call->write ? WRITES_REQUESTED
                                                     : WRITES_NONE);
        snprintf(name, sizeof(name), "%d", event->call);
        if (!map_get(&seen, name))
            *array_push(rows->calls, rows->call_count) = (struct call_row){*call, event->step};
        map_put(&seen, name, row);
    }
    return rows;
}

void step_rows_free(struct step_rows *rows)
{
    if (!rows)
        return;
    for (int64_t i = 0; i < rows->step_count; i++) {
        buf_free(&rows->steps[i]->events);
        free(rows->steps[i]);
    }
    free(rows->steps);
    free(rows->calls);
    turn_rows_free(rows->turns);
    free(rows);
}

#define STEP_VALUES "(?1, ?2, ?3, ?4, ?5, ?6, ?7)"
#define CALL_VALUES "(?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)"

/* For db_run() or db_query(). */
#define STEP_ARGUMENTS(run, row)                                                   \
    "siiiiis", run, (row)->number, (row)->first_call, (row)->calls, (row)->writes, \
        (row)->artifacts, buf_str(&(row)->events)
#define CALL_ARGUMENTS(run, row)                                                         \
    "siiiiiiissji", run, (int64_t)(row).call.number, (row).step, (row).call.request_seq, \
        (row).call.outcome_seq, (int64_t)(row).call.status, (int64_t)(row).call.write,   \
        (int64_t)(row).call.from_journal, (row).call.effect_id, (row).call.sub_agent,    \
        (row).call.target, (int64_t)(row).call.write_outcome

static const char store_step_sql[] =
    "INSERT INTO run_steps AS s VALUES " STEP_VALUES " ON CONFLICT (run, number) DO UPDATE SET "
    "first_call = ?3, calls = ?4, writes = " GREATEST "(s.writes, ?5), "
    "artifacts = s.artifacts + ?6, events = s.events || ?7 "
    "WHERE s.calls != ?4 OR s.writes < ?5 OR ?7 != ''";

/* SQLite's trigger for tags sees only inserts. */
static const char store_call_sql[] =
    DIALECT("REPLACE INTO run_calls VALUES " CALL_VALUES,
            "INSERT INTO run_calls VALUES " CALL_VALUES " ON CONFLICT (run, number) DO UPDATE SET "
            "step = ?3, request = ?4, outcome = ?5, status = ?6, write = ?7, from_journal = ?8, "
            "effect_id = ?9, sub_agent = ?10, target = ?11, write_outcome = ?12");

int step_rows_store(struct db *db, const char *run, const struct step_rows *rows, struct error *err)
{
    int status = turn_rows_store(db, run, rows->turns, err);

    for (int64_t i = 0; i < rows->step_count && status == 0; i++)
        status = db_run(db, err, store_step_sql, STEP_ARGUMENTS(run, rows->steps[i]));
    for (int64_t i = 0; i < rows->call_count && status == 0; i++)
        status = db_run(db, err, store_call_sql, CALL_ARGUMENTS(run, rows->calls[i]));
    return status;
}

#define STORED_STEP "run, number, first_call, calls, writes, artifacts, events FROM run_steps"
#define STORED_CALL                                                                            \
    "run, number, step, request, outcome, status, write, from_journal, effect_id, sub_agent, " \
    "target, write_outcome FROM run_calls"
#define IS_STORED(values, row) \
    "SELECT 1 WHERE " values " = (SELECT " row " WHERE run = ?1 AND number = ?2)"

int step_rows_agree(struct db *db, const char *run, const struct step_rows *rows, struct error *err)
{
    int found = 1;

    for (int64_t i = 0; i < rows->step_count && found > 0; i++) {
        scoped_stmt struct stmt *stmt = db_query(db, err, IS_STORED(STEP_VALUES, STORED_STEP),
                                                 STEP_ARGUMENTS(run, rows->steps[i]));
        found = db_step(db, stmt, err);
    }
    for (int64_t i = 0; i < rows->call_count && found > 0; i++) {
        scoped_stmt struct stmt *stmt = db_query(db, err, IS_STORED(CALL_VALUES, STORED_CALL),
                                                 CALL_ARGUMENTS(run, rows->calls[i]));
        found = db_step(db, stmt, err);
    }
    if (found <= 0)
        return found;
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT 1 WHERE ?2 = (SELECT count(*) FROM run_steps WHERE run = ?1) "
                 "AND ?3 = (SELECT count(*) FROM run_calls WHERE run = ?1) "
                 "AND NOT EXISTS (SELECT 1 FROM unindexed WHERE run = ?1)",
                 "sii", run, rows->step_count, rows->call_count);
    int agree = db_step(db, stmt, err);
    return agree > 0 ? turn_rows_agree(db, run, rows->turns, err) : agree;
}

static int add_outline(void *db, const struct stored_event *event, struct error *err)
{
    return outlines_add(db, event, err);
}

struct upgrade {
    const struct record *record;
    struct buf state; /* Stays empty if the stored one will do. */
};

/* Adds what a state from before the ledger lacks. */
static int upgrade_state(void *arg, const struct run_row *row, struct error *err)
{
    struct upgrade *upgrade = arg;
    struct buf *state = &upgrade->state;
    struct json waiting = json_get(row->state, "waiting");

    if (json_get(row->state, "write_counts").text)
        return 0;
    json_open(state, NULL, '{');
    json_put_members(state, row->state, json_present(waiting) ? FIELDS("waiting") : NULL);
    record_put_write_counts(state, upgrade->record);
    if (json_present(waiting)) {
        json_open(state, "waiting", '{');
        json_put_members(state, waiting, NULL);
        decisions_describe(state, upgrade->record);
        json_close(state, '}');
    }
    json_close(state, '}');
    return 0;
}

static int index_writes(struct db *db, const struct record *record, struct error *err)
{
    struct ledger_rows *rows = ledger_rows_new(record, 0);
    struct upgrade upgrade = {record};
    int status = ledger_rows_store(db, rows, err);

    ledger_rows_free(rows);
    /* A damaged row is for its readers to report. */
    if (status == 0 && runs_get(db, NULL, record->id, upgrade_state, &upgrade, err) < 0)
        status = error_is_ours(err) ? -1 : 0;
    if (upgrade.state.len)
        status = db_run(db, err, "UPDATE runs SET state = ? WHERE id = ?", "js",
                        json_of(&upgrade.state), record->id);
    buf_free(&upgrade.state);
    return status;
}

/* Adds to `*events` how many it read. */
static int index_run(struct db *db, const char *run, int64_t *events, struct error *err)
{
    static const char *const tables[] = {"run_steps",          "run_calls", "run_turns",
                                         "run_earlier_events", "outlines",  "unindexed",
                                         "run_results",        "run_tags"};
    scoped_record struct record *record = journal_load_lean(db, run, err);

    if (!record && err->kind != ERR_CONFLICT && err->kind != ERR_NOT_FOUND)
        return -1;
    if (!record) {
        scoped_free char *problem = xstrdup(err->message);
        log_warn(run, "cannot index the run: %s", problem);
        if (error_is_too_new(err))
            return 0;
        return db_run(
            db, err,
            "UPDATE unindexed SET problem = ?2 WHERE run = ?1 AND coalesce(problem, '') != ?2",
            "ss", run, problem);
    }
    *events += record->event_count;
    for (size_t i = 0; i < countof(tables); i++) {
        scoped_free char *sql = xprintf("DELETE FROM %s WHERE run = ?", tables[i]);
        if (db_run(db, err, sql, "s", run) < 0)
            return -1;
    }
    struct step_rows *rows = step_rows_new(record, 0);
    int status = step_rows_store(db, run, rows, err);
    step_rows_free(rows);
    if (status == 0 && record_ended(record)) {
        struct run_result result = run_result_of(record);
        status = failures_add_result(db, &result, err);
    }
    return status < 0 || index_writes(db, record, err) < 0
               ? -1
               : journal_read(db, run, 0, add_outline, db, err);
}

#define ITS_PROJECT "(SELECT project FROM runs WHERE id = run)"

/* Replaces `*run` with the next, of any project if that is NULL. Returns whether there is one; or
 * -1. */
static int next_unindexed(struct db *db, const char *project, char **run, struct error *err)
{
    scoped_free char *after = *run;
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT run FROM unindexed WHERE run > ?1 AND "
                 "(?2 IS NULL OR ?2 = " ITS_PROJECT ") ORDER BY run LIMIT 1",
                 "ss", after ? after : "", project);
    int found = db_step(db, stmt, err);

    if (found > 0 && !after)
        log_info(NULL, "indexing the steps and calls of stored runs");
    *run = found > 0 ? xstrdup(db_text(stmt, 0)) : NULL;
    return found;
}

int steps_build_index(struct db *db, struct error *err)
{
    scoped_free char *run = NULL;
    int found = 1;

    while (found) {
        if (db_script(db, "BEGIN", err) < 0)
            return -1;
        for (int64_t events = 0; found && events < EVENTS_PER_TRANSACTION;) {
            found = next_unindexed(db, NULL, &run, err);
            if (found < 0 || (found && index_run(db, run, &events, err) < 0))
                return -1;
        }
        if (db_script(db, "COMMIT", err) < 0)
            return -1;
    }
    return 0;
}

int steps_index_project(struct db *db, const char *project, struct error *err)
{
    scoped_free char *run = NULL;
    int64_t events = 0;
    int found;

    while ((found = next_unindexed(db, project, &run, err)) > 0)
        if (index_run(db, run, &events, err) < 0)
            return -1;
    return found;
}

#define DATA_SIZE DIALECT("length(CAST(e.data AS BLOB))", "octet_length(e.data)")

static int is_short(struct db *db, const char *run, int64_t events,
                    const struct earlier_turns *earlier, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err,
                                             "SELECT coalesce(size, " DATA_SIZE
                                             ") FROM " EVENTS_AND_OUTLINES " WHERE e.run = ?",
                                             "s", run);
    size_t bytes = (size_t)(earlier->stored_events + events) * BYTES_PER_EVENT + earlier->bytes;
    int found = 0;

    while (bytes <= SHORT_BYTES && (found = db_step(db, stmt, err)) > 0)
        bytes += (size_t)db_int64(stmt, 0);
    return found < 0 ? -1 : bytes <= SHORT_BYTES;
}

int steps_measure(struct db *db, const char *run, struct run_size *size, struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT (SELECT max(seq) FROM events WHERE run = ?1), "
                 "(SELECT max(number) FROM run_steps WHERE run = ?1 AND first_call >= 0), "
                 "(SELECT max(number) FROM run_calls WHERE run = ?1), "
                 "(SELECT problem FROM unindexed WHERE run = ?1)",
                 "s", run);
    struct earlier_turns earlier;

    if (db_step(db, stmt, err) < 0 || turns_get(db, run, &earlier, err) < 0)
        return -1;
    if (*db_text(stmt, 3))
        return error_set(err, ERR_CONFLICT, "journal_damaged", "%s", db_text(stmt, 3));
    int64_t events = db_int64(stmt, 0);
    int verdict = is_short(db, run, events, &earlier, err);
    *size = (struct run_size){events, MAX(db_int(stmt, 1), earlier.steps),
                              MAX(db_int(stmt, 2), earlier.calls), verdict > 0};
    return verdict < 0 ? -1 : 0;
}

int steps_open(struct db *db, const char *run, struct run_size *size, struct error *err)
{
    if (steps_measure(db, run, size, err) < 0)
        return -1;
    scoped_record struct record *record = size->is_short ? journal_load_lean(db, run, err) : NULL;
    return size->is_short && !record ? -1 : 0;
}

void run_part_free(struct run_part *part)
{
    for (int i = 0; i < part->text_count; i++)
        free(part->texts[i]);
    free(part->texts);
    free(part->used);
    free(part->step.repairs);
    free(part->step.comments);
    *part = (struct run_part){0};
}

static int read_event(struct db *db, const char *run, int64_t seq, struct run_part *part,
                      struct journal_event *event, struct error *err)
{
    int status = outlines_get(db, run, seq, event, err);

    *array_push(part->texts, part->text_count) = (char *)event->data.text;
    return status;
}

static int step_to(struct db *db, struct stmt *stmt, const char *run, const char *noun, int number,
                   struct error *err)
{
    int found = db_step(db, stmt, err);

    return found ? found
                 : error_set(err, ERR_NOT_FOUND, "not_found", "%s has no %s %d", run, noun, number);
}

struct step_reader {
    struct run_part *part;
    char *at; /* In the step's `events`, after the number of the next to read. */
};

/* Goes on for as long as the step's events follow one another. */
static int add_to_step(void *arg, const struct stored_event *stored, size_t size, struct error *err)
{
    struct step_reader *reader = arg;
    struct journal_event event = {0};
    char *end;

    if (outlines_take(&event, stored, size, err) < 0)
        return -1;
    *array_push(reader->part->texts, reader->part->text_count) = (char *)event.data.text;
    event.call = *reader->at == ':' ? (int)strtol(reader->at + 1, &reader->at, 10) : 0;
    step_apply(&reader->part->step, &event);
    if (strtol(reader->at, &end, 10) != stored->seq + 1)
        return 1;
    reader->at = end;
    return 0;
}

/* `events` is that column of run_steps. */
static int read_step_events(struct db *db, const char *run, const char *events,
                            struct run_part *part, struct error *err)
{
    for (struct step_reader reader = {part, (char *)events}; *reader.at == ' ';) {
        int64_t seq = strtol(reader.at + 1, &reader.at, 10) & INT32_MAX;
        int found = outlines_read(db, run, seq - 1, true, add_to_step, &reader, err);
        if (found <= 0)
            return found < 0 ? -1 : event_damaged(run, seq, "or one after it is missing", err);
    }
    return 0;
}

static int read_stored_step(struct db *db, const char *run, int number, struct run_part *part,
                            struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT first_call, calls, writes, events FROM run_steps "
                 "WHERE run = ? AND number = ? AND first_call >= 0",
                 "si", run, (int64_t)number);

    if (step_to(db, stmt, run, "step", number, err) < 0)
        return -1;
    part->step = (struct step){.number = number,
                               .first_call = db_int(stmt, 0) & 0xFFFFFFF,
                               .call_count = db_int(stmt, 1) & 0xFFFFFFF};
    part->sent = db_int(stmt, 2) == WRITES_SENT;
    return read_step_events(db, run, db_text(stmt, 3), part, err);
}

/* It is the next turn that tells the model how a turn's last step went. */
static int read_observation(struct db *db, const char *next, struct run_part *part,
                            struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT events FROM run_steps WHERE run = ? AND number = ?", "si", next,
                 (int64_t)part->step.number);
    int found = db_step(db, stmt, err);

    return found <= 0 ? found : read_step_events(db, next, db_text(stmt, 0), part, err);
}

int steps_read(struct db *db, const char *run, int number, struct run_part *part, struct error *err)
{
    struct turn turn;

    if (turns_find(db, run, TURN_STEP, number, &turn, err) < 0)
        return -1;
    if (read_stored_step(db, turn.run, number, part, err) < 0)
        return *turn.next ? turn_damaged(run, err) : -1;
    if (!*turn.next)
        return 0;
    part->step.from_journal = true;
    part->sent = false;
    return number == turn.last_step ? read_observation(db, turn.next, part, err) : 0;
}

static enum call_status status_at(struct stmt *stmt, int column)
{
    return (enum call_status)MIN((unsigned)db_int(stmt, column), CALL_CANCELLED);
}

static int read_stored_call(struct db *db, const char *run, int number, struct run_part *part,
                            struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err,
                                             "SELECT request, outcome, step, status, write, "
                                             "from_journal, effect_id, sub_agent, write_outcome "
                                             "FROM run_calls WHERE run = ? AND number = ?",
                                             "si", run, (int64_t)number);
    struct journal_event request, outcome = {0};

    if (step_to(db, stmt, run, "call", number, err) < 0 ||
        read_event(db, run, db_int(stmt, 0), part, &request, err) < 0 ||
        (db_int(stmt, 1) && read_event(db, run, db_int(stmt, 1), part, &outcome, err) < 0))
        return -1;
    part->step.number = db_int(stmt, 2);
    part->call = (struct call){
        .number = number,
        .step = &part->step,
        .status = status_at(stmt, 3),
        .write = db_int(stmt, 4),
        .from_journal = db_int(stmt, 5),
        .write_outcome = (enum write_outcome)((unsigned)db_int(stmt, 8) % 3),
        .target = json_get(request.data, "target"),
        .arguments = json_get(request.data, "arguments"),
        .request = request.data,
        .outcome = outcome.data,
        .started_at = request.at,
        .finished_at = outcome.at,
    };
    snprintf(part->call.effect_id, ID_SIZE, "%s", db_text(stmt, 6));
    snprintf(part->call.sub_agent, ID_SIZE, "%s", db_text(stmt, 7));
    return 0;
}

int steps_read_call(struct db *db, const char *run, int number, struct run_part *part,
                    struct error *err)
{
    struct turn turn;

    if (turns_find(db, run, TURN_CALL, number, &turn, err) < 0)
        return -1;
    if (read_stored_call(db, turn.run, number, part, err) < 0)
        return *turn.next ? turn_damaged(run, err) : -1;
    part->call.from_journal |= *turn.next != '\0';
    return 0;
}

#define USED "target, status FROM run_calls WHERE run = ?1 AND number > ?2 AND number <= ?2 + ?3"

int steps_read_used(struct db *db, const char *run, struct run_part *part, struct error *err)
{
    struct turn turn;

    if (turns_find(db, run, TURN_STEP, part->step.number, &turn, err) < 0)
        return -1;
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 DIALECT("SELECT DISTINCT " USED " ORDER BY number",
                         "SELECT " USED " GROUP BY 1, 2 ORDER BY min(number)"),
                 "sii", turn.run, (int64_t)part->step.first_call, (int64_t)part->step.call_count);
    struct json target;
    int found;

    while ((found = db_step(db, stmt, err)) > 0) {
        if (db_json(stmt, 0, &target, err) < 0)
            return -1;
        target.text = *array_push(part->texts, part->text_count) = xmemdup(target.text, target.len);
        if (json_type(target) == JSON_STRING)
            *array_push(part->used, part->used_count) =
                (struct call){.target = target, .status = status_at(stmt, 1)};
    }
    return found;
}

static int next_stored_with_artifacts(struct db *db, const char *run, int *number, int *skip,
                                      struct error *err)
{
    scoped_stmt struct stmt *stmt =
        db_scan(db, err,
                "SELECT number, artifacts FROM run_steps "
                "WHERE run = ? AND number > ? AND artifacts > 0 ORDER BY number",
                "si", run, (int64_t)*number);
    int found;

    while ((found = db_step(db, stmt, err)) > 0) {
        *number = db_int(stmt, 0);
        if (db_int(stmt, 1) > *skip)
            break;
        *skip -= db_int(stmt, 1);
    }
    return found;
}

int steps_next_with_artifacts(struct db *db, const char *run, int *number, int *skip,
                              struct error *err)
{
    for (struct turn turn;; *number = turn.last_step) {
        if (turns_find(db, run, TURN_STEP, *number + 1, &turn, err) < 0)
            return -1;
        int found = next_stored_with_artifacts(db, turn.run, number, skip, err);
        if (found || !*turn.next)
            return found;
    }
}

#define STEPS_THAT_WRITE LOOK_UP("run_steps", "s", "s.run = t.run AND writes != 0")
#define THEIR_CALLS           \
    LOOK_UP("run_calls", "c", \
            "c.run = t.run AND c.number > first_call AND c.number <= first_call + calls")

static const char reuse_sql[] = WITH_TURNS
    "SELECT CAST(sum(reused) AS bigint), count(*) FILTER (WHERE reused > 0 AND live = 0) FROM "
    "(SELECT count(*) FILTER (WHERE (from_journal != 0 OR t.run != ?1) AND write_outcome = ?2) "
    "AS reused, count(*) FILTER (WHERE from_journal = 0 AND t.run = ?1) AS live "
    "FROM turns t" STEPS_THAT_WRITE THEIR_CALLS "WHERE write != 0 GROUP BY effect_id) AS effects";

int steps_count_reuse(struct db *db, const char *run, struct reuse *reuse, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(db, err, reuse_sql, "si", run, (int64_t)WRITE_DONE);

    if (db_step(db, stmt, err) < 0)
        return -1;
    *reuse = (struct reuse){db_int(stmt, 0), db_int(stmt, 1)};
    return 0;
}
