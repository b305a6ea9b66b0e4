/* Keeping the ledger in step with the journal. */
#include "storage/tables/ledger.h"

#include "base/mem.h"
#include "server/policy/rules/rules.h"
#include "storage/db.h"
#include "storage/rules/totals.h"

#include <string.h>

#define OUR_PROJECT "(SELECT project FROM runs WHERE id = ?3)"

/* An event that matters to the ledger, with what it needs of the record, which may grow. */
struct change {
    enum event_type type;
    int64_t seq, at;
    struct json data;
    struct call call; /* Zeroed for an event of a step or the run. */
    int64_t step;
    bool copied;
    bool is_earlier; /* An earlier turn's: it is in the ledger, and only has to be held. */
    enum freedom freedom;
    struct identity identity;
    enum write_outcome outcome;
};

struct ledger_rows {
    char run[ID_SIZE], family[ID_SIZE], line[ID_SIZE];
    struct json subject;
    bool live;  /* The events are not a new run's first, nor an import's. */
    bool holds; /* It can still write. A run that goes on from it holds what it inherits. */
    struct change *changes;
    size_t count;
};

static bool concerns_a_write(const struct change *change)
{
    return (change->type == EVENT_CALL_SENT || change->type == EVENT_CALL_FINISHED) &&
           json_type(json_get(change->data, "effect_id")) == JSON_STRING;
}

static void describe_call(struct change *change, const struct call *call)
{
    change->call = *call;
    change->outcome = write_outcome_read(call, change->data);
    if (!concerns_a_write(change))
        return;
    struct json stored = json_get(change->data, "identity");
    change->identity = stored.text ? identity_read(stored)
                                   : identity_of(call->target, call->arguments, (struct json){0},
                                                 (struct json){0});
}

static void add_change(struct ledger_rows *rows, const struct record *record, int64_t seq)
{
    const struct journal_event *event = &record->events[seq - 1];
    const struct call *call = record_call(record, event->call);
    const struct step *step = record_step(record, event->step);
    struct change *change = array_push(rows->changes, rows->count);

    *change = (struct change){event->type, seq, event->at, event->data, .step = event->step};
    if (event->type == EVENT_RUN_WAITING)
        call = record_call(record, json_int(json_get(event->data, "call"), 0));
    if (step) {
        change->copied = step->from_journal;
        change->freedom = call ? call_freedom(record, call) : step_freedom(record, step);
    }
    if (call)
        describe_call(change, call);
}

/*
 * Only a fork asks whether its line holds a record that is not free, so the settled turns of any
 * other run need no rows. With them, a conversation's would grow as the square of its writes.
 */
static void add_earlier_calls(struct ledger_rows *rows, const struct record *record)
{
    for (int i = 0; i < record->earlier.calls; i++) {
        const struct call *call = record->calls[i];
        if (!call->outcome.text || (!call->write && !*call->sub_agent) ||
            (!record->in_fork && call->step->number <= record->settled_steps))
            continue;
        struct change *change = array_push(rows->changes, rows->count);
        *change = (struct change){.type = EVENT_CALL_FINISHED,
                                  .data = call->outcome,
                                  .step = call->step->number,
                                  .copied = true,
                                  .is_earlier = true,
                                  .freedom = call_freedom(record, call)};
        describe_call(change, call);
    }
}

struct ledger_rows *ledger_rows_new(const struct record *record, int64_t after)
{
    struct ledger_rows *rows = xalloc(sizeof(*rows));
    bool replay = json_present(record->replay);

    *rows = (struct ledger_rows){.live = after > 0,
                                 .holds = !replay && (after || !record_ended(record))};
    memcpy(rows->run, record->id, ID_SIZE);
    memcpy(rows->family, record->family, ID_SIZE);
    record_line(record, rows->line);
    rows->subject = record->subject;
    if (rows->holds && !after)
        add_earlier_calls(rows, record);
    /* A replay's copies matter only where their originals are not here, as after an import. */
    for (int64_t seq = after + 1; seq <= record->event_count && !(replay && after); seq++)
        if (record_changes_ledger(record, seq))
            add_change(rows, record, seq);
    return rows;
}

void ledger_rows_free(struct ledger_rows *rows)
{
    if (rows)
        free(rows->changes);
    free(rows);
}

static int insert_write(struct db *db, const struct ledger_rows *rows, const struct change *change,
                        const char *id, bool is_copy, struct error *err)
{
    const struct identity *identity = &change->identity;
    bool is_here = !*change->call.sub_agent;

    if (is_here && !rows->live &&
        db_run(db, err, "DELETE FROM ledger WHERE family = ? AND id = ? AND request = 0", "ss",
               rows->family, id) < 0)
        return -1;
    return db_run(
        db, err,
        "INSERT INTO ledger (family, id, sender, project, line, call, request, "
        "is_copy, target, place, exact, content, shape, declared, key, outcome, first_at, "
        "reply_run, reply) VALUES (?1, ?2, ?3, " OUR_PROJECT ", ?4, ?5, ?6, ?7, ?8, ?9, "
        "?10, ?11, ?12, ?13, ?14, ?15, ?16, ?3, ?17) ON CONFLICT DO NOTHING",
        "ssssiiijssssssiii", rows->family, id, rows->run, rows->line, (int64_t)change->call.number,
        is_here ? change->call.request_seq : 0, (int64_t)is_copy, change->call.target,
        identity->place, identity->exact, identity->content, identity->shape, identity->declared,
        identity->key, (int64_t)(is_here ? change->outcome : WRITE_DONE), change->at,
        is_here && change->type == EVENT_CALL_FINISHED ? change->seq : 0);
}

static int note_send(struct db *db, const struct ledger_rows *rows, const struct change *change,
                     const char *family, const char *id, struct error *err)
{
    return db_run(
        db, err,
        "UPDATE ledger SET sends = sends + 1, flight_run = ?3, flight_at = nullif(?4, 0), "
        "outcome = CASE outcome WHEN 1 THEN 1 ELSE 0 END "
        "WHERE family = ?1 AND id = ?2 AND " UNINDEXED("project") " = " OUR_PROJECT,
        "sssi", family, id, rows->run,
        json_true(json_get(change->data, "to_caller")) ? 0 : change->at);
}

/* A write that is done stays so. That a send's outcome is unknown is news only from its sender. */
static int note_outcome(struct db *db, const struct ledger_rows *rows, const struct change *change,
                        const char *family, const char *id, struct error *err)
{
    return db_run(db, err,
                  "UPDATE ledger SET outcome = ?4, flight_run = NULL, reply_run = ?3, reply = ?5 "
                  "WHERE family = ?1 AND id = ?2 AND " UNINDEXED(
                      "project") " = " OUR_PROJECT
                                 " AND outcome != 1 AND (?4 != 0 OR flight_run = ?3)",
                  "sssii", family, id, rows->run, (int64_t)change->outcome, change->seq);
}

#define SET_HOLD                                                                 \
    "INSERT INTO ledger_holds AS h VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) " \
    "ON CONFLICT (line, id) DO UPDATE SET holder = ?3, step = ?4, call = ?5, copied = ?6, "

/* A call whose record was taken while it was in doubt gets it back only by ending the doubt. */
static int take_hold(struct db *db, const struct ledger_rows *rows, const struct change *change,
                     const char *id, struct error *err)
{
    bool takes = !rows->live || change->type == EVENT_CALL_SENT || !change->call.sends ||
                 (change->outcome == WRITE_DONE && !change->call.from_journal);

    if (!rows->holds)
        return 0;
    return db_run(db, err,
                  SET_HOLD "freedom = ?7, wording = ?8, wording_content = ?9 "
                           "WHERE ?10 != 0 OR (h.holder, h.call) = (?3, ?5)",
                  "sssiiiissi", rows->line, id, rows->run, change->step,
                  (int64_t)change->call.number, (int64_t)change->copied, (int64_t)change->freedom,
                  change->identity.exact, change->identity.content, (int64_t)takes);
}

/*
 * A sub-agent passes on what it still holds. If it failed, its killed steps' records stay as they
 * were. A copy has only the report, so it takes whatever was free.
 */
static int inherit_hold(struct db *db, const struct ledger_rows *rows, const struct change *change,
                        const char *id, struct error *err)
{
    if (!rows->holds)
        return 0;
    return db_run(db, err,
                  SET_HOLD "freedom = CASE ?7 WHEN 0 THEN 0 ELSE " GREATEST "(h.freedom, ?7) END "
                           "WHERE h.holder = ?10 OR (?11 = 0 AND h.freedom > 0)",
                  "sssiiiisssi", rows->line, id, rows->run, change->step,
                  (int64_t)change->call.number, (int64_t)change->copied, (int64_t)change->freedom,
                  "", "", change->call.sub_agent, (int64_t)rows->live);
}

/*
 * A copy stands in for a write whose sender is not here. A write of another family, found by an
 * identity that spans the project, is changed only by a run that is live here.
 */
static int store_write_event(struct db *db, const struct ledger_rows *rows,
                             const struct change *change, struct error *err)
{
    char id[ID_SIZE], family[ID_SIZE];
    bool is_copy = json_is(json_get(change->data, "source"), "journal");
    bool is_send = change->type == EVENT_CALL_SENT || change->type == EVENT_WRITE_RESENT;
    bool is_foreign = *json_copy(json_get(change->data, "family"), family, sizeof(family));
    bool is_done = !is_send && change->outcome == WRITE_DONE;
    const char *owner = is_foreign && rows->live && !is_copy ? family : rows->family;

    json_copy(json_get(change->data, "effect_id"), id, sizeof(id));
    if (change->is_earlier)
        return concerns_a_write(change) && (!is_foreign || is_done)
                   ? take_hold(db, rows, change, id, err)
                   : 0;
    if (concerns_a_write(change) && (!is_foreign || is_done || (!rows->live && !is_copy)) &&
        (insert_write(db, rows, change, id, is_copy || is_foreign, err) < 0 ||
         take_hold(db, rows, change, id, err) < 0))
        return -1;
    if (is_send)
        return note_send(db, rows, change, owner, id, err);
    return is_copy && !is_done ? 0 : note_outcome(db, rows, change, owner, id, err);
}

static int store_report(struct db *db, const struct ledger_rows *rows, const struct change *change,
                        struct error *err)
{
    bool wrote = json_at(json_get(change->data, "targets"), 0).text != NULL;
    char id[ID_SIZE];

    json_each (effect, json_get(change->data, "effects")) {
        json_copy(effect, id, sizeof(id));
        /* Live, the sub-agent has stored its own rows. After an import, its run may never come. */
        if ((wrote && !rows->live && !change->is_earlier &&
             insert_write(db, rows, change, id, true, err) < 0) ||
            inherit_hold(db, rows, change, id, err) < 0)
            return -1;
    }
    return 0;
}

static int store_wait(struct db *db, const struct ledger_rows *rows, const struct change *change,
                      struct error *err)
{
    struct json earlier = json_get(change->data, "earlier");
    scoped_free char *wait = json_strdup(json_get(change->data, "id"));
    scoped_free char *family = json_strdup(json_get(earlier, "family"));
    scoped_free char *id = json_strdup(json_get(earlier, "effect_id"));

    if (!wait || json_is(json_get(change->data, "cause"), "damaged_journal"))
        return 0;
    return db_run(db, err,
                  "INSERT INTO ledger_waits VALUES (?1, ?2, ?3, ?4) "
                  "ON CONFLICT (run) DO UPDATE SET wait = ?2, family = ?3, id = ?4",
                  "ssss", rows->run, wait, family ? family : rows->family,
                  id ? id : change->call.effect_id);
}

/* Only as it happens, so an import adds nothing, and an index that is built again nothing twice. */
static int store_amounts(struct db *db, const struct ledger_rows *rows, const struct change *change,
                         struct error *err)
{
    char subject[DIGEST_SIZE];

    if (!rows->live)
        return 0;
    rules_digest_subject(rows->subject, subject);
    return totals_add(db,
                      &(struct counted_call){rows->run, rows->family, rows->line, subject,
                                             change->at, change->data},
                      err);
}

static int store_change(struct db *db, const struct ledger_rows *rows, const struct change *change,
                        struct error *err)
{
    switch (change->type) {
    case EVENT_CALL_COUNTED:
        return store_amounts(db, rows, change, err);
    case EVENT_RUN_WAITING:
        return store_wait(db, rows, change, err);
    case EVENT_RUN_DECIDED:
    case EVENT_RUN_STOPPING:
        return db_run(db, err, "DELETE FROM ledger_waits WHERE run = ?", "s", rows->run);
    case EVENT_STEP_FINISHED:
    case EVENT_STEP_OBSERVED:
        return change->freedom == HELD
                   ? 0
                   : db_run(db, err,
                            "UPDATE ledger_holds SET freedom = " GREATEST "(freedom, ?3) "
                            "WHERE holder = ?1 AND step = ?2",
                            "sii", rows->run, change->step, (int64_t)change->freedom);
    case EVENT_CALL_ABANDONED:
    case EVENT_CALL_RECLAIMED:
        return db_run(db, err,
                      "UPDATE ledger_holds SET freedom = ?4 "
                      "WHERE holder = ?1 AND step = ?2 AND call = ?3",
                      "siii", rows->run, change->step, (int64_t)change->call.number,
                      (int64_t)change->freedom);
    default:
        return *change->call.sub_agent ? store_report(db, rows, change, err)
                                       : store_write_event(db, rows, change, err);
    }
}

int ledger_rows_store(struct db *db, const struct ledger_rows *rows, struct error *err)
{
    for (size_t i = 0; i < rows->count; i++)
        if (store_change(db, rows, &rows->changes[i], err) < 0)
            return -1;
    return 0;
}

int ledger_rows_agree(struct db *db, const struct ledger_rows *rows, struct error *err)
{
    char id[ID_SIZE];
    int found = 1;

    for (size_t i = 0; i < rows->count && found > 0; i++) {
        const struct change *change = &rows->changes[i];
        if (change->is_earlier || !concerns_a_write(change) ||
            json_get(change->data, "family").text)
            continue;
        /* A call that was answered by another's record need not have its digests. */
        bool is_first = !json_is(json_get(change->data, "source"), "journal") &&
                        change->type == EVENT_CALL_SENT &&
                        !json_true(json_get(change->data, "resend"));
        scoped_stmt struct stmt *stmt = db_query(
            db, err,
            "SELECT 1 FROM ledger WHERE family = ?1 AND id = ?2 AND (outcome = 1 OR ?3 = 0) "
            "AND (is_copy != 0 OR ?4 = 0 OR (place, exact, content, declared) = (?5, ?6, ?7, ?8))",
            "ssiissss", rows->family,
            json_copy(json_get(change->data, "effect_id"), id, sizeof(id)),
            (int64_t)(change->type == EVENT_CALL_FINISHED && change->outcome == WRITE_DONE),
            (int64_t)is_first, change->identity.place, change->identity.exact,
            change->identity.content, change->identity.declared);
        found = db_step(db, stmt, err);
    }
    return found;
}
