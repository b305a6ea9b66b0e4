/* Reading the ledger. */
#include "storage/tables/ledger.h"

#include "base/mem.h"
#include "storage/db.h"
#include "storage/rules/totals.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define COLUMNS                                                                              \
    "l.id, l.family, sender, l.call, place, exact, content, shape, declared, key, outcome, " \
    "sends, "                                                                                \
    "first_at, flight_run IS NOT NULL, flight_at, request, reply_run, reply"
#define NO_HOLD ", 0, 0, 0, 0, 0"
/* PostgreSQL is not to look for a family's writes by walking all writes in this order. */
#define NUMBER DIALECT("number", "number + 0")
#define BY_NUMBER " ORDER BY " NUMBER

#define IN_DOUBT " FROM ledger l " INDEXED_BY("ledger_in_doubt")
#define BY_CONTENT " FROM ledger l " INDEXED_BY("ledger_by_content")
#define BY_DECLARED " FROM ledger l " INDEXED_BY("ledger_by_declared")
#define BY_KEY " FROM ledger l " INDEXED_BY("ledger_by_key")
#define FREE_HOLDS " FROM ledger_holds h " INDEXED_BY("ledger_holds_free")
#define ITS_WRITE LOOK_UP("ledger", "l", "l.family = ?2 AND l.id = h.id")

static void copy_column(struct stmt *stmt, int column, char *out, size_t size)
{
    snprintf(out, size, "%s", db_text(stmt, column));
}

/* Reads COLUMNS, and then what the asker's line knows of the record, from `freedom` on. */
static struct recorded_write read_write(struct stmt *stmt, int64_t started_at)
{
    int64_t flight_at = db_int64(stmt, 14);
    struct recorded_write write = {
        .call = db_int(stmt, 3),
        .outcome = (enum write_outcome)((unsigned)db_int(stmt, 10) % 3),
        .sends = db_int(stmt, 11),
        .first_sent_at = db_int64(stmt, 12),
        .request_seq = db_int64(stmt, 15),
        .reply_seq = db_int64(stmt, 17),
        .freedom = (enum freedom)(db_int(stmt, 18) & FREE_KILLED),
        .copied = db_int(stmt, 19),
        .own_step = db_int(stmt, 20),
        .held_as_same = db_int(stmt, 21),
        .held_as_near = db_int(stmt, 22),
    };
    struct identity *identity = &write.identity;
    char *digests[] = {identity->place, identity->exact,    identity->content,
                       identity->shape, identity->declared, identity->key};

    write.in_flight = write.outcome == WRITE_UNKNOWN && db_int(stmt, 13) &&
                      (!flight_at || flight_at >= started_at);
    copy_column(stmt, 0, write.id, ID_SIZE);
    copy_column(stmt, 1, write.family, ID_SIZE);
    copy_column(stmt, 2, write.run, ID_SIZE);
    copy_column(stmt, 16, write.reply_run, ID_SIZE);
    for (size_t i = 0; i < countof(digests); i++)
        copy_column(stmt, 4 + (int)i, digests[i], IDENTITY_SIZE);
    return write;
}

/* Adds nothing if the run was deleted, as one of another family that ended a doubt may be. */
static int read_event(struct db *db, const char *run, int64_t seq, struct buf *out,
                      struct error *err)
{
    if (!seq)
        return 0;
    scoped_stmt struct stmt *stmt =
        db_query(db, err,
                 "SELECT e.type, e.at, e.hash, e.data, "
                 "(SELECT hash FROM events WHERE run = ?1 AND seq = ?2 - 1) "
                 "FROM runs LEFT JOIN events e ON run = id AND seq = ?2 WHERE id = ?1",
                 "si", run, seq);
    char hash[DIGEST_SIZE];
    struct json data;
    int found = db_step(db, stmt, err);

    if (found <= 0)
        return found;
    if (db_is_null(stmt, 3))
        return event_damaged(run, seq, "is missing", err);
    if (db_json(stmt, 3, &data, err) < 0)
        return -1;
    const struct stored_event event = {
        run, seq, db_text(stmt, 0), db_int64(stmt, 1), .data = data.text, .data_len = data.len};
    if (strcmp(event_hash(db_text(stmt, 4), &event, hash), db_text(stmt, 2)) != 0)
        return event_damaged(run, seq, EVENT_CHANGED, err);
    buf_add(out, data.text, data.len);
    return 0;
}

/* Returns whether the write's record can be believed; or -1. */
static int read_record(struct db *db, struct recorded_write *write, struct error *err)
{
    if (write->outcome == WRITE_DONE) {
        scoped_stmt struct stmt *stmt =
            db_query(db, err, "SELECT 1 FROM damaged_runs WHERE run = ?", "s", write->reply_run);
        int damaged = db_step(db, stmt, err);
        if (damaged)
            return damaged < 0 ? -1 : 0;
    }
    if (read_event(db, write->run, write->request_seq, &write->request, err) == 0 &&
        read_event(db, write->reply_run, write->reply_seq, &write->reply, err) == 0)
        return 1;
    return error_is_ours(err) ? -1 : 0;
}

struct search {
    struct db *db;
    const struct ledger_question *question;
    int64_t started_at;
    struct ledger_answer *answer;
    struct error *err;
};

/* Takes the statement. Stops early once the answer has a write of the relation `enough`. */
static int consider(const struct search *search, struct stmt *query, enum relation enough)
{
    scoped_stmt struct stmt *stmt = query;
    int found;

    while ((found = db_step(search->db, stmt, search->err)) > 0) {
        struct recorded_write write = read_write(stmt, search->started_at);
        ledger_consider(search->answer, search->question, &write);
        if (*search->answer->writes[enough].id)
            return 0;
    }
    return found;
}

static int find_in_doubt(const struct search *search)
{
    const struct ledger_question *question = search->question;

    return consider(search,
                    db_query(search->db, search->err,
                             "SELECT " COLUMNS NO_HOLD IN_DOUBT
                             " WHERE family = ? AND place = ? AND outcome = 0" BY_NUMBER,
                             "ss", question->family, question->identity.place),
                    WRITE_IN_FLIGHT);
}

/* A sub-agent's free records are its own and its sub-agents' until it ends. */
static int find_freed(const struct search *search)
{
    const struct ledger_question *question = search->question;

    return consider(search,
                    db_query(search->db, search->err,
                             "SELECT " COLUMNS
                             ", freedom, copied, CASE holder WHEN ?3 THEN step ELSE 0 END, "
                             "wording = ?7, wording_content = ?8 " FREE_HOLDS ITS_WRITE
                             "WHERE h.line = ?1 AND freedom > 0 AND outcome = 1 AND request != 0 "
                             "AND (holder = ?3 OR holder = ?1 OR " STRPOS "(?4, holder) > 0) "
                             "AND (place = ?5 OR wording = ?7 OR (freedom = 3 AND target = ?6)) "
                             "ORDER BY number",
                             "sssjsjss", question->line, question->family, question->run,
                             question->ancestors, question->identity.place, question->target,
                             question->identity.exact, question->identity.content),
                    WRITE_SAME_FREE);
}

/* To a fork, whatever its line has not held is free. */
static int find_done(const struct search *search)
{
    const struct ledger_question *question = search->question;

    if (*search->answer->writes[WRITE_SAME_FREE].id ||
        (!question->in_fork && !*question->identity.declared))
        return 0;
    return consider(
        search,
        db_query(search->db, search->err,
                 "SELECT * FROM (SELECT " COLUMNS ", ?3 != 0 AND NOT EXISTS (SELECT 1 FROM "
                 "ledger_holds h WHERE h.line = ?4 AND h.id = l.id) AS free, 0, 0, 0, 0, "
                 "number " BY_CONTENT
                 " WHERE family = ?1 AND content = ?2 AND outcome = 1) AS done "
                 "WHERE free OR ?5 != 0" BY_NUMBER,
                 "ssisi", question->family, question->identity.content, (int64_t)question->in_fork,
                 question->line, (int64_t)(*question->identity.declared != '\0')),
        WRITE_SAME_FREE);
}

static int find_declared(const struct search *search, const char *project)
{
    const struct ledger_question *question = search->question;

    if (!*question->identity.declared)
        return 0;
    return consider(
        search,
        db_query(search->db, search->err,
                 "SELECT " COLUMNS NO_HOLD BY_DECLARED
                 " WHERE project = ?1 AND declared = ?2 AND declared != '' AND "
                 "outcome != 2 AND (family = ?3 OR (?4 != 0 AND is_copy = 0 "
                 "AND NOT EXISTS (SELECT 1 FROM imports WHERE run = sender)))" BY_NUMBER,
                 "sssi", project, question->identity.declared, question->family,
                 (int64_t)question->project_scope),
        WRITE_SAME_DECLARED);
}

static int find_by_name_and_key(const struct search *search, const char *project)
{
    const struct ledger_question *question = search->question;

    if (*question->named &&
        consider(
            search,
            db_query(search->db, search->err,
                     "SELECT " COLUMNS NO_HOLD
                     " FROM ledger l WHERE family = ? AND id = ? AND " UNINDEXED("project") " = ?",
                     "sss", question->named_family, question->named, project),
            WRITE_NAMED) < 0)
        return -1;
    if (!*question->identity.key)
        return 0;
    return consider(search,
                    db_query(search->db, search->err,
                             "SELECT " COLUMNS NO_HOLD BY_KEY
                             " WHERE family = ? AND key = ? AND key != '' AND exact != ?" BY_NUMBER,
                             "sss", question->family, question->identity.key,
                             question->identity.exact),
                    WRITE_SAME_KEY);
}

/* The ledger has no row for a write that never left. */
#define UNSENT_CALLS \
    LOOK_UP("run_calls", "c", "c.run = r.id AND write != 0 AND target = ?2 AND effect_id = ''")
#define ITS_OUTCOME LOOK_UP("events", "e", "e.run = r.id AND e.seq = c.outcome")
#define UNSENT "SELECT e.at, e.data FROM runs r" UNSENT_CALLS ITS_OUTCOME "WHERE r.family = ?1"

/* A denial is a rule's, but for a mistake, an outage, or a fork that was made not to write. */
static bool is_stopped(struct json status, struct json code)
{
    return (json_is(status, "rejected") || json_is(status, "denied")) && json_present(code) &&
           !json_is(code, "invalid_arguments") && !json_is(code, "tool_unavailable") &&
           !json_is(code, "write_denied");
}

/* Lowers `*unavailable_at` to when the target first could not be reached. */
static int find_unsent(const struct search *search, int64_t *unavailable_at)
{
    scoped_stmt struct stmt *stmt = db_scan(search->db, search->err, UNSENT, "sj",
                                            search->question->family, search->question->target);
    struct json data;
    int found;

    while ((found = db_step(search->db, stmt, search->err)) > 0) {
        if (db_json(stmt, 1, &data, IGNORE_ERROR) < 0) {
            search->answer->incomplete = true;
            continue;
        }
        struct json code = json_get(json_get(data, "error"), "code");
        if (json_is(code, "tool_unavailable"))
            *unavailable_at = MIN(*unavailable_at, db_int64(stmt, 0));
        search->answer->was_stopped |= is_stopped(json_get(data, "status"), code);
    }
    return found;
}

/* The parameters ?1 to ?5 of the SQL below. */
#define OF_RETRY(question)                                                                  \
    (question)->family, (question)->line, (question)->target, (question)->identity.content, \
        (question)->identity.declared
#define OF_OTHER_LINE "l.family = ?1 AND l.line != ?2"
#define IS_UNHELD                                                                   \
    "(NOT EXISTS (SELECT 1 FROM ledger_holds h WHERE h.line = ?2 AND h.id = l.id) " \
    "AND l.id NOT IN (SELECT value FROM json_each(?6)))"
#define UNDONE "ledger WHERE family = ?1 AND line != ?2 AND target = ?3 AND outcome != 1"
#define SAME_UNDONE UNDONE " AND (content = ?4 OR (declared = ?5 AND ?5 != ''))"

/*
 * A write that came after a failed one may have taken its place. That goes by the target, since the
 * retry may word its write otherwise; but one that the retry has met already counts only if the
 * very same write failed before it, in its own line.
 */
static const char superseding_sql[] =
    "SELECT " COLUMNS NO_HOLD " FROM ledger l WHERE " OF_OTHER_LINE " AND outcome != 2 AND "
    "CASE WHEN " IS_UNHELD " THEN number > (SELECT min(" NUMBER ") FROM " UNDONE
    ") OR first_at >= ?7 "
    "ELSE EXISTS (SELECT 1 FROM " SAME_UNDONE
    " AND line = l.line AND number < l.number) END" BY_NUMBER " LIMIT 1";

static const char unaccounted_sql[] =
    "SELECT " COLUMNS NO_HOLD " FROM ledger l WHERE " OF_OTHER_LINE " AND outcome = 1 AND "
    "target = ?3 AND " IS_UNHELD BY_NUMBER " LIMIT 1";

/* Takes the statement. */
static int find_first(const struct search *search, struct stmt *query, enum relation relation)
{
    scoped_stmt struct stmt *stmt = query;
    int found = db_step(search->db, stmt, search->err);

    if (found > 0)
        search->answer->writes[relation] = read_write(stmt, search->started_at);
    return found;
}

static int find_for_retry(const struct search *search)
{
    const struct ledger_question *question = search->question;
    struct db *db = search->db;
    struct error *err = search->err;
    int64_t unavailable_at = INT64_MAX;

    if (!question->in_retry)
        return 0;
    if (find_unsent(search, &unavailable_at) < 0 ||
        find_first(search,
                   db_query(db, err, superseding_sql, "ssjssji", OF_RETRY(question),
                            question->also_held, unavailable_at),
                   WRITE_SUPERSEDING) < 0 ||
        find_first(
            search,
            db_query(db, err, unaccounted_sql, "ssjssj", OF_RETRY(question), question->also_held),
            WRITE_UNACCOUNTED) < 0)
        return -1;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT 1 FROM " SAME_UNDONE " AND outcome = 2 LIMIT 1", "ssjss",
                 OF_RETRY(question));
    int found = db_step(db, stmt, err);
    search->answer->was_refused = found > 0;
    return found < 0 ? -1 : 0;
}

/* Returns whether the line is the follow-up of a turn that did not succeed, or may be; or -1. */
static int follows_failure(const struct search *search)
{
    scoped_stmt struct stmt *own =
        db_query(search->db, search->err, "SELECT head FROM run_heads WHERE run = ?", "s",
                 search->question->line);
    int found = db_step(search->db, own, search->err);
    char earlier[ID_SIZE];
    struct json head;

    if (found <= 0 || db_json(own, 0, &head, IGNORE_ERROR) < 0)
        return found;
    scoped_stmt struct stmt *stmt = db_query(
        search->db, search->err, "SELECT 1 FROM runs WHERE id = ? AND status != 'succeeded'", "s",
        json_copy(json_get(head, "follows"), earlier, sizeof(earlier)));
    return db_step(search->db, stmt, search->err);
}

#define ANY_OF_FAMILY(table) \
    "EXISTS (SELECT 1 FROM runs" LOOK_UP(table, "listed", "run = id") "WHERE family = ?1)"
#define ANY_RESTORED ANY_OF_FAMILY("restored_runs")
#define ANY_IMPORTED ANY_OF_FAMILY("imports")
#define UNINDEXED_RUNS "unindexed" LOOK_UP("runs", "runs", "id = run")

static const char family_sql[] =
    "SELECT CASE WHEN ?3 != 0 THEN "
    "EXISTS (SELECT 1 FROM ledger WHERE family = ?1 AND line != ?2 AND outcome != 2) END, "
    "CASE WHEN EXISTS (SELECT 1 FROM restored_runs) THEN " ANY_RESTORED " END, "
    "EXISTS (SELECT 1 FROM " UNINDEXED_RUNS "WHERE family = ?1) OR "
    "EXISTS (SELECT 1 FROM damaged_runs WHERE family = ?1), "
    "EXISTS (SELECT 1 FROM ledger_holds WHERE line = ?2 AND id = ?4 AND "
    "(holder, call) != (?5, ?6)), "
    "CASE WHEN ?7 != 0 THEN " ANY_IMPORTED " END, "
    "EXISTS (SELECT 1 FROM restored_runs WHERE run = ?2)";

static int read_family(const struct search *search)
{
    const struct ledger_question *question = search->question;
    struct ledger_answer *answer = search->answer;
    scoped_stmt struct stmt *stmt = db_query(
        search->db, search->err, family_sql, "ssissii", question->family, question->line,
        (int64_t)question->asks_for_others, question->named, question->run, (int64_t)question->call,
        (int64_t)(*answer->writes[WRITE_SAME_UNKNOWN].id != '\0'));

    if (db_step(search->db, stmt, search->err) < 0)
        return -1;
    answer->others_wrote = db_int(stmt, 0);
    answer->incomplete |= db_int(stmt, 2);
    answer->named_is_taken = db_int(stmt, 3);
    answer->imported = db_int(stmt, 4);
    /* The line came from a backup. Or its family did, and it could reuse writes that the backup may
     * lack. */
    int restored = db_int(stmt, 5);
    if (!restored && db_int(stmt, 1))
        restored = question->in_fork ? 1 : follows_failure(search);
    answer->restored = restored > 0;
    return restored < 0 ? -1 : 0;
}

/* See storage/migrations/postgres/001_takeover.sql. */
int64_t ledger_deposed_sender(struct db *db, const char *family, const char *id, struct error *err)
{
    if (!db_is_shared(db))
        return 0;
    scoped_stmt struct stmt *stmt =
        db_query(db, err, "SELECT max(epoch) FROM late_writes WHERE family = ? AND id = ?", "ss",
                 family, id);
    return db_step(db, stmt, err) < 0 ? -1 : db_int64(stmt, 0);
}

static int read_lateness(struct db *db, struct recorded_write *write, struct error *err)
{
    if (*write->id && write->outcome == WRITE_UNKNOWN)
        write->deposed_sender = ledger_deposed_sender(db, write->family, write->id, err);
    return write->deposed_sender < 0 ? -1 : 0;
}

int ledger_ask(struct db *db, const char *project, const struct ledger_question *question,
               int64_t started_at, struct ledger_answer *answer, struct error *err)
{
    const struct search search = {db, question, started_at, answer, err};

    if (totals_complete_checks(db, project, question, &answer->checks, err) < 0)
        return -1;
    if (question->of_read)
        return 0;
    if (find_by_name_and_key(&search, project) < 0 || find_in_doubt(&search) < 0 ||
        find_declared(&search, project) < 0 || find_freed(&search) < 0 || find_done(&search) < 0 ||
        find_for_retry(&search) < 0 || read_family(&search) < 0)
        return -1;
    for (size_t i = 0; i < countof(answer->writes); i++) {
        struct recorded_write *write = &answer->writes[i];
        int sound = *write->id && !write->in_flight ? read_record(db, write, err) : 1;
        if (sound < 0 || read_lateness(db, write, err) < 0)
            return -1;
        if (sound)
            continue;
        buf_free(&write->request);
        *write = (struct recorded_write){0};
        answer->incomplete = true;
    }
    return 0;
}

int ledger_list(struct db *db, const char *family,
                void (*visit)(void *arg, const struct recorded_write *write), void *arg,
                struct error *err)
{
    scoped_stmt struct stmt *stmt = db_scan(
        db, err,
        "SELECT " COLUMNS NO_HOLD " FROM ledger l WHERE family = ? AND outcome != 2" BY_NUMBER, "s",
        family);
    int found;

    while ((found = db_step(db, stmt, err)) > 0) {
        struct recorded_write write = read_write(stmt, 0);
        if (read_event(db, write.run, write.request_seq, &write.request, err) < 0)
            return -1;
        visit(arg, &write);
        buf_free(&write.request);
    }
    return found;
}

#define WAIT_IS_OURS HELD("(SELECT project FROM runs WHERE runs.id = w.run)")

int ledger_find_resolved(struct db *db, void (*visit)(void *arg, const char *run, const char *wait),
                         void *arg, struct error *err)
{
    scoped_stmt struct stmt *stmt = db_query(
        db, err,
        "SELECT run, wait FROM ledger_waits w WHERE " WAIT_IS_OURS " AND CASE id WHEN '' THEN "
        "NOT EXISTS (SELECT 1 FROM restored_runs) ELSE (SELECT outcome FROM ledger l "
        "WHERE l.family = w.family AND l.id = w.id) != 0 END ORDER BY run",
        "");
    int found;

    while ((found = db_step(db, stmt, err)) > 0)
        visit(arg, db_text(stmt, 0), db_text(stmt, 1));
    return found;
}
