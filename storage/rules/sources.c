/* The rowids of events give one order to all that a family's runs have sent and seen. */
#include "storage/rules/sources.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/record.h"
#include "server/policy/rules/request_fields.h"
#include "server/policy/rules/rules.h"
#include "server/policy/rules/values.h"
#include "storage/db.h"

#include <string.h>

#define MESSAGES "events " INDEXED_BY("events_with_messages") " WHERE type = 'message.received'"
#define FAMILY_RUNS "runs r " INDEXED_BY("runs_by_family")
#define FAMILY_EVENTS FAMILY_RUNS " " THEN_JOIN " events e ON e.run = r.id"
#define FAMILY_CALLS(event)                                                                    \
    "SELECT e.rowid, e.data FROM " FAMILY_RUNS " " THEN_JOIN                                   \
    " run_calls c ON c.run = r.id " THEN_JOIN " events e ON e.run = r.id AND e.seq = c." event \
    " WHERE r.family = ?1 AND e.rowid < ?2 AND c.sub_agent = '' AND "

struct wanted {
    struct json value;
    struct needle needle;
    bool given;      /* By the caller. */
    int64_t seen_at; /* Otherwise the first result that has it; or 0. */
    bool planted;    /* The family sent it before that. */
};

struct search {
    struct db *db;
    const char *family;
    int64_t before;
    struct wanted *all;
    size_t count;
    struct error *err;
};

#define each_wanted(item, search) \
    for (struct wanted *item = (search)->all; item < (search)->all + (search)->count; item++)

/* A chat's task quotes the earlier messages, a line each. Only a user's are the caller's words. */
static bool quotes_another(const char *line)
{
    static const char any[] = "{\"role\":\"", user[] = "{\"role\":\"user\"";

    return strncmp(line, any, strlen(any)) == 0 && strncmp(line, user, strlen(user)) != 0;
}

static void note_words(const struct search *search, struct json string)
{
    scoped_free char *text = json_strdup(string);
    scoped_buf struct buf own = {0};

    for (char *rest = text, *line; (line = strsep(&rest, "\n"));)
        if (!quotes_another(line))
            buf_printf(&own, "%s\n", line);
    each_wanted (item, search)
        item->given |= own.len && needle_in_text(&item->needle, own.data, own.len);
}

static void note_variables(const struct search *search, struct json variables)
{
    json_each_member (name, value, variables)
        each_wanted (item, search)
            item->given = item->given || needle_in_value(&item->needle, value);
}

/* Takes only what came with each run's own request: a fork or a follow-up of a sub-agent's run has
 * copies of a task and variables that a model wrote. */
static int read_requests(const struct search *search, bool of_task)
{
    scoped_stmt struct stmt *stmt = db_scan(
        search->db, search->err,
        "SELECT kind, seq, data FROM " FAMILY_EVENTS " WHERE family = ?1 AND e.rowid < ?2 AND "
        "kind IN ('run', 'fork', 'follow_up') AND e.seq = 1 UNION ALL "
        "SELECT kind, seq, data FROM " FAMILY_EVENTS
        " WHERE ?3 = 0 AND family = ?1 AND e.rowid < ?2 AND "
        "kind = 'follow_up' AND e.type = 'run.message'",
        "sii", search->family, search->before, (int64_t)of_task);
    struct json data;
    int found;

    while ((found = db_step(search->db, stmt, search->err)) > 0) {
        const char *kind = db_text(stmt, 0);
        if (db_json(stmt, 2, &data, search->err) < 0)
            return -1;
        if (of_task)
            note_words(search, strcmp(kind, "fork") == 0
                                   ? json_get(json_get(data, "fork"), "message")
                                   : json_get(data, "task"));
        else if (strcmp(kind, "run") == 0 || db_int(stmt, 1) > 1)
            note_variables(search, json_get(data, "variables"));
    }
    return found;
}

static int read_messages(const struct search *search)
{
    bool all_given = true;
    struct json data;
    int found;

    each_wanted (item, search)
        all_given &= item->given;
    if (all_given)
        return 0;
    /* Copies are left out, as their originals are in the family too, unless they were imported. */
    scoped_stmt struct stmt *stmt =
        db_scan(search->db, search->err,
                "SELECT data FROM " MESSAGES " AND rowid < ?2 AND run IN (SELECT id FROM runs "
                "WHERE family = ?1 AND NOT EXISTS (SELECT 1 FROM imports WHERE run = id))",
                "si", search->family, search->before);
    while ((found = db_step(search->db, stmt, search->err)) > 0) {
        if (db_json(stmt, 0, &data, search->err) < 0)
            return -1;
        if (!json_get(data, "source").text)
            note_words(search, json_get(data, "text"));
    }
    return found;
}

static bool has_needle(void *needle, struct json value)
{
    return value.text && needle_in_value(needle, value);
}

/* `source` is "tool" or "tool.field". What an imported journal says, this server has not seen. */
static int read_results(const struct search *search, const char *source)
{
    size_t len = strcspn(source, ".");
    scoped_free char *target = xprintf("\"%.*s\"", (int)len, source);
    scoped_stmt struct stmt *stmt = db_scan(
        search->db, search->err,
        FAMILY_CALLS("outcome") "c.target = ?3 AND c.status = ?4 AND "
                                "NOT EXISTS (SELECT 1 FROM imports WHERE run = r.id) AND "
                                "NOT (c.from_journal != 0 AND EXISTS (SELECT 1 FROM runs " THEN_JOIN
                                " imports ON run = id WHERE family = ?1))",
        "sisi", search->family, search->before, target, (int64_t)CALL_SUCCEEDED);
    const char *field = source + len + (source[len] == '.');
    struct json data;
    int found;

    while ((found = db_step(search->db, stmt, search->err)) > 0) {
        int64_t at = db_int64(stmt, 0);
        struct json result = {0};
        each_wanted (item, search) {
            if (item->given || (item->seen_at && item->seen_at < at))
                continue;
            if (!result.text && db_json(stmt, 1, &data, search->err) < 0)
                return -1;
            result = result.text ? result : json_or_null(json_get(data, "result"));
            if (values_at(result, field, has_needle, &item->needle))
                item->seen_at = at;
        }
    }
    return found;
}

static void note_sent(const struct search *search, int64_t at, struct json request)
{
    struct json arguments = json_get(request, "arguments");
    scoped_request_fields struct request_fields sent = {0};
    scoped_buf struct buf path = {0};

    if (request_fields_read(json_get(request, "target"), arguments, &sent))
        json_put_buf(&path, NULL, &sent.path);
    each_wanted (item, search)
        if (!item->given && !item->planted && at < item->seen_at)
            item->planted =
                needle_derives_from(&item->needle, arguments) ||
                (path.len && (needle_derives_from(&item->needle, json_of(&path)) ||
                              needle_derives_from(&item->needle, json_of(&sent.fields))));
}

/* A call that was denied or rejected, and never sent, has reached no service. */
static int read_arguments(const struct search *search)
{
    int64_t last = 0;
    struct json data;
    int found;

    each_wanted (item, search)
        last = !item->given && item->seen_at > last ? item->seen_at : last;
    if (!last)
        return 0;
    scoped_stmt struct stmt *stmt =
        db_scan(search->db, search->err,
                FAMILY_CALLS("request") "(c.status NOT IN (?3, ?4) OR c.effect_id != '')", "siii",
                search->family, last, (int64_t)CALL_REJECTED, (int64_t)CALL_DENIED);
    while ((found = db_step(search->db, stmt, search->err)) > 0) {
        if (db_json(stmt, 1, &data, search->err) < 0)
            return -1;
        note_sent(search, db_int64(stmt, 0), data);
    }
    return found;
}

static int read_sources(const struct search *search, struct json sources)
{
    rule_each (item, sources) {
        scoped_free char *source = json_strdup(item);
        bool is_task = json_is(item, "task");
        if ((is_task || json_is(item, "variables")
                 ? read_requests(search, is_task)
                 : read_results(search, source ? source : "")) < 0 ||
            (is_task && read_messages(search) < 0))
            return -1;
    }
    return read_arguments(search);
}

int sources_put_unseen(struct db *db, const char *family, int64_t before, struct json check,
                       struct buf *out, struct error *err)
{
    struct json unless = json_get(json_get(check, "rule"), "unless_from"), unseen = {0};
    struct search search = {db, family, before, .err = err};

    json_each (value, json_get(check, "values")) {
        struct wanted *item = array_push(search.all, search.count);
        *item = (struct wanted){value};
        needle_init(&item->needle, value);
    }
    if (!search.count)
        return 0;
    int status = read_sources(&search, json_get(unless, "sources"));
    each_wanted (item, &search) {
        if (!unseen.text && !item->given && (!item->seen_at || item->planted))
            unseen = item->value;
        needle_free(&item->needle);
    }
    free(search.all);
    json_put_optional(out, "unseen", unseen);
    return status;
}
