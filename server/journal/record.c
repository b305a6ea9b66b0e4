#include "server/journal/record.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/fold.h"
#include "server/journal/turns.h"
#include "server/policy/exchange.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* Keeps sums of an imported journal's figures from overflowing. */
#define MAX_FIGURE ((int64_t)1 << 44)

const char *const write_outcome_names[] = {"unknown", "done", "refused", NULL};
const char *const wait_need_names[] = {"decision", "signal", "nothing", NULL};
const char *const run_kind_names[] = {"run", "replay", "fork", "follow_up", "child", NULL};
const char *const run_status_names[] = {"queued", "running",   "waiting", "succeeded",
                                        "failed", "cancelled", NULL};
const char *const call_status_names[] = {"pending",  "pending", "unknown",   "succeeded", "failed",
                                         "rejected", "denied",  "cancelled", NULL};

struct record *record_new(const char *id)
{
    struct record *record = xalloc(sizeof(*record));

    record->holders = 1;
    snprintf(record->id, sizeof(record->id), "%s", id);
    record->texts = turn_texts_new(record->id);
    return record;
}

struct record *record_hold(const struct record *record)
{
    struct record *held = (struct record *)record;

    held->holders++;
    return held;
}

void step_free(struct step *step)
{
    free(step->clock);
    free(step->notices);
    free(step->repairs);
    free(step->comments);
    free(step);
}

void record_free(struct record *record)
{
    if (!record || --record->holders > 0)
        return;
    turn_texts_release(record->texts);
    free(record->earlier.ranges);
    for (int i = 0; i < record->step_count; i++)
        step_free(record->steps[i]);
    for (int i = 0; i < record->call_count; i++)
        free(record->calls[i]);
    free(record->events);
    free(record->steps);
    free(record->calls);
    mailbox_free(&record->mailbox);
    map_free(&record->callbacks);
    free(record->inherited);
    map_free(&record->calls_by_match);
    map_free(&record->calls_by_effect);
    map_free(&record->rejections);
    map_free(&record->warned_steps);
    map_free(&record->outcomes);
    free(record);
}

void record_free_indirect(struct record **record)
{
    record_free(*record);
}

bool record_ended(const struct record *record)
{
    return record->status >= RUN_SUCCEEDED;
}

const char *record_head(const struct record *record)
{
    return record->events[record->event_count - 1].hash;
}

int record_finished_steps(const struct record *record)
{
    const struct step *last = record_last_step(record);

    return record->step_count - (last && !last->outcome.text);
}

struct step *record_step(const struct record *record, int number)
{
    return number >= 1 && number <= record->step_count ? record->steps[number - 1] : NULL;
}

struct step *record_last_step(const struct record *record)
{
    return record_step(record, record->step_count);
}

struct call *record_call(const struct record *record, int64_t number)
{
    return number >= 1 && number <= record->call_count ? record->calls[number - 1] : NULL;
}

struct call *record_awaited_call(const struct record *record)
{
    return record_call(record, json_int(json_get(record->waiting, "call"), 0));
}

struct call *record_find_call(const struct record *record, int step, const char *match,
                              int occurrence)
{
    scoped_free char *name = fold_match_key(step, match, occurrence);

    return map_get(&record->calls_by_match, name);
}

bool record_calls_tools(const struct record *record)
{
    return json_is(json_get(record->agent, "style"), "tool_calling");
}

bool record_in_retry(const struct record *record)
{
    return json_true(json_get(json_present(record->fork) ? record->fork : record->parent, "retry"));
}

bool record_interactive(const struct record *record)
{
    return json_true(json_get(record->created, "interactive"));
}

void record_line(const struct record *record, char line[ID_SIZE])
{
    struct json top = json_at(record->ancestors, 0);

    if (!*json_copy(top.text ? top : json_get(record->parent, "run"), line, ID_SIZE))
        memcpy(line, record->id, ID_SIZE);
}

bool record_changes_ledger(const struct record *record, int64_t seq)
{
    const struct journal_event *event = &record->events[seq - 1];
    const struct call *call = record_call(record, event->call);

    switch (event->type) {
    case EVENT_RUN_WAITING:
        return json_is(json_get(event->data, "reason"), "effect_in_doubt");
    case EVENT_RUN_DECIDED:
        return call && call->write;
    case EVENT_RUN_STOPPING:
        return record->call_count > 0;
    case EVENT_STEP_FINISHED:
    case EVENT_STEP_OBSERVED:
        return record_step(record, event->step)->call_count > 0;
    case EVENT_CALL_COUNTED:
        return true;
    case EVENT_CALL_REQUESTED:
    case EVENT_CALL_DELEGATED:
        return false;
    default:
        return call && (call->write || *call->sub_agent);
    }
}

const struct call *record_find_rejection(const struct record *record, const struct step *step,
                                         const char *exact)
{
    scoped_free char *key = fold_match_key(step->number, exact, 0);

    return map_get(&record->rejections, key);
}

void record_put_write_counts(struct buf *out, const struct record *record)
{
    json_open(out, "write_counts", '{');
    json_put_int(out, "done", record->write_counts[WRITE_DONE]);
    json_put_int(out, "refused", record->write_counts[WRITE_REFUSED]);
    json_put_int(out, "unknown", record->write_counts[WRITE_UNKNOWN]);
    json_close(out, '}');
}

enum write_outcome write_outcome_read(const struct call *call, struct json data)
{
    static const char answered[] = " answered HTTP ";
    int stated = choice_index(json_get(data, "outcome"), write_outcome_names);
    int status = choice_index(json_get(data, "status"), call_status_names);

    if (stated >= 0 || status <= CALL_UNKNOWN)
        return stated >= 0 ? (enum write_outcome)stated : WRITE_UNKNOWN;
    /* The first journals state none, but have the HTTP status in the result or the error. */
    int http_status = (int)(json_int(json_get(json_get(data, "result"), "status"), 200) & 0x3FF);
    if (status == CALL_SUCCEEDED)
        return exchange_is_target(call->target) ? write_outcome_of_status(http_status, true)
                                                : WRITE_DONE;
    scoped_free char *message = json_strdup(json_get(json_get(data, "error"), "message"));
    const char *said =
        message && json_get(data, "effect_id").text ? strstr(message, answered) : NULL;
    return said ? write_outcome_of_status((int)strtol(said + strlen(answered), NULL, 10), false)
                : WRITE_REFUSED;
}

bool call_may_have_written(const struct call *call)
{
    return *call->effect_id && call->write_outcome != WRITE_REFUSED;
}

bool call_settled(const struct call *call)
{
    return call->status >= CALL_SUCCEEDED;
}

bool step_in_state(const struct step *step)
{
    return step->start.text && !step->killed;
}

char *event_hash(const char *previous, const struct stored_event *event, char out[DIGEST_SIZE])
{
    scoped_free char *prefix = xprintf("%s\n%s\n%" PRId64 "\n%s\n%" PRId64 "\n", previous,
                                       event->run, event->seq, event->type, event->at);

    sha256_hex2(prefix, strlen(prefix), event->data, event->data_len, out);
    return out;
}

static void hash_event(const struct record *record, struct journal_event *event)
{
    int64_t count = record->event_count;

    event_hash(count ? record->events[count - 1].hash : "",
               &(struct stored_event){record->id, count + 1, event_type_names[event->type],
                                      event->at, .data = event->data.text,
                                      .data_len = event->data.len},
               event->hash);
}

/* Takes the event's data, which has `size` bytes as stored. Returns whether the event can follow
 * those before it. */
static bool add(struct record *record, struct journal_event *event, size_t size)
{
    /* Of the gap before the event. */
    bool was_down =
        event->type == EVENT_RUN_STARTED || (event_definitions[event->type].scope == TO_RUN &&
                                             json_true(json_get(event->data, "recovering")));
    bool was_active = record->status == RUN_RUNNING && !record->parked && !was_down;
    int64_t since = was_active ? record->events[record->event_count - 1].at : event->at;

    if (event->at < 0 || event->at > MAX_FIGURE || !fold_event(record, event)) {
        free((char *)event->data.text);
        return false;
    }
    if (event->at > since && record->active_ms < MAX_FIGURE)
        record->active_ms += event->at - since;
    record->active_ms = MAX(record->active_ms, 0);
    record->bytes += size;
    turn_texts_take(record->texts, (char *)event->data.text);
    *array_push(record->events, record->event_count) = *event;
    return true;
}

static int refuse(enum event_type type, const char *problem, struct error *err)
{
    return error_set(err, ERR_INTERNAL, "internal_error", "the event %s was refused: %s",
                     event_type_names[type], problem);
}

int record_append_copy(struct record *record, enum event_type type, int64_t at, struct json data,
                       struct error *err)
{
    scoped_buf struct buf stating = {0};
    struct buf line = {0};
    int format = event_format(type, data);

    /* By this an older version knows not to read the event. */
    if (format > 1) {
        json_open(&stating, NULL, '{');
        json_put_int(&stating, "format", format);
        json_put_members(&stating, data, FIELDS("format"));
        json_close(&stating, '}');
        data = json_of(&stating);
    }
    json_minify(&line, data);
    /* A clock that is far off must not keep a run from recording even its own failure. */
    struct journal_event event = {.type = type,
                                  .at = MIN(MAX(at, 0), MAX_FIGURE),
                                  .data = {xrealloc(line.data, line.len + 1), line.len}};
    hash_event(record, &event);
    return add(record, &event, line.len)
               ? 0
               : refuse(type, "it cannot follow the events before it", err);
}

int record_append(struct record *record, enum event_type type, int64_t at, struct json data,
                  struct error *err)
{
    if (event_check(type, data, true, err) < 0)
        return refuse(type, err->message, err);
    if (event_format(type, data) > format_in_use())
        return refuse(type, "another server cannot yet read its format", err);
    return record_append_copy(record, type, at, data, err);
}

int event_damaged(const char *run, int64_t seq, const char *problem, struct error *err)
{
    return error_set(err, ERR_CONFLICT, "journal_damaged", "event %" PRId64 " of %s %s", seq, run,
                     problem);
}

/* The caller frees it. */
static struct json lean_copy(struct json data)
{
    scoped_buf struct buf kept = {0};

    json_open(&kept, NULL, '{');
    json_put_members(&kept, data,
                     FIELDS("result", "result_text", "results", "call_results", "stdout", "stderr",
                            "images", "observation", "readings"));
    /* An HTTP status may be all that tells a write's outcome. */
    struct json status = json_get(json_get(data, "result"), "status");
    if (json_type(status) == JSON_NUMBER) {
        json_open(&kept, "result", '{');
        json_put(&kept, "status", status);
        json_close(&kept, '}');
    }
    json_close(&kept, '}');
    return (struct json){xmemdup(kept.data, kept.len), kept.len};
}

int record_restore(void *arg, const struct stored_event *event, struct error *err)
{
    struct record *record = arg;
    int64_t seq = record->event_count + 1;
    struct json data;
    int type = event_type_of(event->type);

    if (event->seq != seq)
        return event_damaged(record->id, seq, "is missing", err);
    if (json_parse_wrapped(event->data, event->data_len, &data, err) < 0 ||
        json_type(data) != JSON_OBJECT || data.len != event->data_len)
        return event_damaged(record->id, seq, "is not a JSON object", err);
    struct journal_event next = {.at = event->at};
    struct stored_event own = *event;
    own.run = record->id;
    if (strcmp(event_hash(seq > 1 ? record_head(record) : "", &own, next.hash), event->hash) != 0)
        return event_damaged(record->id, seq, EVENT_CHANGED, err);
    if (type < 0 || format_stated(data) > NEWEST_FORMAT)
        return format_too_new(record->id, seq, err);
    next.type = (enum event_type)type;
    next.data =
        record->lean ? lean_copy(data) : (struct json){xmemdup(data.text, data.len), data.len};
    return add(record, &next, data.len)
               ? 0
               : event_damaged(record->id, seq, "cannot follow the events before it", err);
}

void record_restore_outline(struct record *record, const struct stored_event *outline, size_t size)
{
    struct json data = {outline->data, outline->data_len};
    struct call *call = record_call(record, json_int(json_get(data, "call"), 0));

    /* The guard reads a write's result, and the model may be told the answer to a question. */
    if (!call || call->write || *call->sub_agent || json_get(call->arguments, "question").text ||
        !json_is(json_get(data, "status"), call_status_names[CALL_SUCCEEDED]) ||
        json_get(data, "child").text || format_stated(data) > NEWEST_FORMAT)
        return;
    struct journal_event event = {.type = EVENT_CALL_FINISHED,
                                  .at = outline->at,
                                  .data = {xmemdup(data.text, data.len), data.len}};
    memcpy(event.hash, outline->hash, strnlen(outline->hash, DIGEST_SIZE - 1));
    if (add(record, &event, size))
        call->outlined = true;
}

void record_fill_outlines(struct record *record, const struct step *step, struct json outcomes)
{
    struct json number = {0}, outcome = {0};

    for (int i = 0; i < step->call_count; i++) {
        struct call *call = record->calls[step->first_call + i];
        if (!call->outlined || !json_next(outcomes, &number, &outcome))
            continue;
        char *text = xmemdup(outcome.text, outcome.len);
        turn_texts_take(record->texts, text);
        call->outcome = (struct json){text, outcome.len};
        call->outlined = false;
    }
}

struct stored_event record_event(const struct record *record, int64_t seq)
{
    const struct journal_event *event = &record->events[seq - 1];

    return (struct stored_event){
        .run = record->id,
        .seq = seq,
        .type = event_type_names[event->type],
        .at = event->at,
        .hash = event->hash,
        .data = event->data.text,
        .data_len = event->data.len,
    };
}

bool record_in_outage(const struct record *record)
{
    return json_is(json_get(record->waiting, "reason"), "outage");
}

enum wait_need wait_need_of(struct json reason)
{
    if (json_is(reason, "signal"))
        return NEEDS_SIGNAL;
    return json_is(reason, "sleep") || json_is(reason, "outage") ? NEEDS_NOTHING : NEEDS_DECISION;
}

enum wait_need record_need(const struct record *record)
{
    return wait_need_of(json_get(record->waiting, "reason"));
}

int64_t record_wake_at(const struct record *record)
{
    if (record->deferred)
        return record->due_at;
    return record->parked ? record->parked_until
                          : json_int(json_get(record->waiting, "expires_at"), 0);
}
