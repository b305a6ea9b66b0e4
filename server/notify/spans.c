#include "server/notify/spans.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/record.h"
#include "storage/tables/journal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define TRACE_DIGITS 32
#define SPAN_DIGITS 16
/* Places in "00-TRACE-SPAN-FLAGS". */
#define TRACE_AT 3
#define SPAN_AT (TRACE_AT + TRACE_DIGITS + 1)
#define FLAGS_AT (SPAN_AT + SPAN_DIGITS + 1)
#define TRACEPARENT_LEN (FLAGS_AT + 2)
/* For one run, which keeps a request within the 4 MiB that collectors usually take. */
#define MAX_BYTES (2 * MIB)
#define MAX_ANCESTORS 64
#define LABEL_SIZE 256

enum span_kind {
    KIND_INTERNAL = 1,
    KIND_CLIENT = 3
};
#define STATUS_ERROR 2

struct tracer {
    const struct record *record;
    struct json models;
    struct buf *out;
    size_t limit;
    int64_t left_out;
    char trace[TRACE_DIGITS + 1];
    char root[SPAN_DIGITS + 1], above[SPAN_DIGITS + 1]; /* The run's span, and its parent or "". */
    bool sampled;
    char agent[LABEL_SIZE];
};

static bool is_hex_field(const char *text, size_t digits, bool may_be_zero)
{
    return strspn(text, "0123456789abcdef") == digits &&
           (may_be_zero || strspn(text, "0") < digits);
}

bool traceparent_valid(const char *header)
{
    return header && strlen(header) == TRACEPARENT_LEN && strncmp(header, "00-", TRACE_AT) == 0 &&
           is_hex_field(header + TRACE_AT, TRACE_DIGITS, false) && header[SPAN_AT - 1] == '-' &&
           is_hex_field(header + SPAN_AT, SPAN_DIGITS, false) && header[FLAGS_AT - 1] == '-' &&
           is_hex_field(header + FLAGS_AT, 2, true);
}

static char *span_id(const char *run, const char *part, int64_t number, char out[SPAN_DIGITS + 1])
{
    scoped_free char *name = xprintf("%s/%s/%" PRId64, run, part, number);
    char digest[DIGEST_SIZE];

    sha256_hex(name, strlen(name), digest);
    snprintf(out, SPAN_DIGITS + 1, "%.16s", digest);
    return out;
}

struct ancestor {
    char parent[ID_SIZE];
    char traceparent[TRACEPARENT_LEN + 2];
};

static int read_ancestor(void *arg, const struct stored_event *event, struct error *err)
{
    struct ancestor *ancestor = arg;
    struct json created;

    if (json_parse_wrapped(event->data, event->data_len, &created, err) < 0)
        return -1;
    json_copy(json_get(json_get(created, "parent"), "run"), ancestor->parent, ID_SIZE);
    json_copy(json_get(created, "traceparent"), ancestor->traceparent,
              sizeof(ancestor->traceparent));
    return 1;
}

/* A sub-agent's run belongs to the trace of the run at the top, under the call that made it. */
static int find_trace(struct db *db, struct tracer *tracer, struct error *err)
{
    const struct record *record = tracer->record;
    struct ancestor ancestor = {0};
    char top[ID_SIZE], digest[DIGEST_SIZE];

    memcpy(ancestor.parent, record->id, ID_SIZE);
    for (int depth = 0; *ancestor.parent && depth < MAX_ANCESTORS; depth++) {
        memcpy(top, ancestor.parent, ID_SIZE);
        if (depth == 1)
            span_id(top, "call", json_int(json_get(record->parent, "call"), 0), tracer->above);
        ancestor = (struct ancestor){0};
        if (journal_read(db, top, 0, read_ancestor, &ancestor, err) < 0)
            return -1;
    }
    bool continues = traceparent_valid(ancestor.traceparent);
    sha256_hex(top, strlen(top), digest);
    memcpy(tracer->trace, continues ? ancestor.traceparent + TRACE_AT : digest, TRACE_DIGITS);
    if (continues && !*tracer->above)
        memcpy(tracer->above, ancestor.traceparent + SPAN_AT, SPAN_DIGITS);
    tracer->sampled = !continues || (strtol(ancestor.traceparent + FLAGS_AT, NULL, 16) & 1);
    return 0;
}

static void put_typed(struct buf *out, const char *key, const char *type, const char *value)
{
    json_open(out, NULL, '{');
    json_put_str(out, "key", key);
    json_open(out, "value", '{');
    json_put_str(out, type, value);
    json_close(out, '}');
    json_close(out, '}');
}

void spans_put_attribute(struct buf *out, const char *key, const char *value)
{
    if (*value)
        put_typed(out, key, "stringValue", value);
}

static void put_label(struct buf *out, const char *key, struct json value)
{
    char text[LABEL_SIZE];

    spans_put_attribute(out, key, json_copy(value, text, sizeof(text)));
}

/* Nothing if it is negative. */
static void put_count(struct buf *out, const char *key, int64_t value)
{
    scoped_free char *text = xprintf("%" PRId64, value);

    if (value >= 0)
        put_typed(out, key, "intValue", text);
}

static void put_nanoseconds(struct buf *out, const char *key, int64_t ms)
{
    scoped_free char *text = xprintf("%" PRId64 "000000", ms);

    json_put_str(out, key, text);
}

struct span {
    const char *operation, *subject;
    const char *id, *parent;
    enum span_kind kind;
    int64_t start, end;
};

/* Leaves the attributes open. */
static void open_span(const struct tracer *tracer, const struct span *span)
{
    struct buf *out = tracer->out;
    scoped_free char *name =
        xprintf("%s%s%s", span->operation, *span->subject ? " " : "", span->subject);

    json_open(out, NULL, '{');
    json_put_str(out, "traceId", tracer->trace);
    json_put_str(out, "spanId", span->id);
    json_put_str(out, "parentSpanId", span->parent);
    json_put_str(out, "name", name);
    json_put_int(out, "kind", span->kind);
    put_nanoseconds(out, "startTimeUnixNano", span->start);
    put_nanoseconds(out, "endTimeUnixNano", span->end > span->start ? span->end : span->start);
    json_open(out, "attributes", '[');
    spans_put_attribute(out, "reprise.run.id", tracer->record->id);
}

/* Of an error, only the code goes out: its message may quote the run's data. */
static void close_span(struct buf *out, struct json outcome)
{
    struct json error = json_get(outcome, "error");

    put_label(out, "error.type", json_get(error, "code"));
    json_close(out, ']');
    if (json_present(error)) {
        json_open(out, "status", '{');
        json_put_int(out, "code", STATUS_ERROR);
        json_close(out, '}');
    }
    json_close(out, '}');
}

static bool has_room(struct tracer *tracer)
{
    bool room = tracer->out->len < tracer->limit;

    tracer->left_out += !room;
    return room;
}

static void put_chat(const struct tracer *tracer, int64_t seq)
{
    const struct journal_event *event = &tracer->record->events[seq - 1];
    struct json usage = json_get(event->data, "usage");
    char name[LABEL_SIZE], asked[LABEL_SIZE], id[SPAN_DIGITS + 1];
    struct json model =
        json_get(tracer->models, json_copy(json_get(event->data, "model"), name, sizeof(name)));
    struct buf *out = tracer->out;

    json_copy(json_get(model.text ? model : event->data, "model"), asked, sizeof(asked));
    open_span(tracer,
              &(struct span){"chat", asked, span_id(tracer->record->id, "event", seq, id),
                             tracer->root, KIND_CLIENT,
                             event->at - json_int(json_get(event->data, "ms"), 0), event->at});
    spans_put_attribute(out, "gen_ai.operation.name", "chat");
    put_label(out, "gen_ai.provider.name", json_get(model, "provider"));
    spans_put_attribute(out, "gen_ai.request.model", asked);
    put_count(out, "gen_ai.usage.input_tokens", json_int(json_get(usage, "input_tokens"), -1));
    put_count(out, "gen_ai.usage.output_tokens", json_int(json_get(usage, "output_tokens"), -1));
    put_count(out, "reprise.step", json_int(json_get(event->data, "step"), -1));
    close_span(out, (struct json){0});
}

static void put_step(const struct tracer *tracer, const struct step *step)
{
    char id[SPAN_DIGITS + 1];

    open_span(tracer, &(struct span){
                          "execute_step", "", span_id(tracer->record->id, "step", step->number, id),
                          tracer->root, KIND_INTERNAL, step->started_at, step->finished_at});
    put_count(tracer->out, "reprise.step", step->number);
    close_span(tracer->out, step->outcome);
}

static void put_call(struct tracer *tracer, const struct call *call)
{
    const char *run = tracer->record->id;
    char target[LABEL_SIZE], id[SPAN_DIGITS + 1], step[SPAN_DIGITS + 1];
    struct buf *out = tracer->out;

    open_span(tracer,
              &(struct span){"execute_tool", json_copy(call->target, target, sizeof(target)),
                             span_id(run, "call", call->number, id),
                             span_id(run, "step", call->step->number, step), KIND_INTERNAL,
                             call->started_at, call->finished_at});
    spans_put_attribute(out, "gen_ai.operation.name", "execute_tool");
    spans_put_attribute(out, "gen_ai.tool.name", target);
    spans_put_attribute(out, "reprise.call.effect", call->write ? "write" : "read");
    spans_put_attribute(out, "reprise.call.status", call_status_names[call->status]);
    spans_put_attribute(out, "reprise.call.source", call->from_journal ? "journal" : "live");
    close_span(out, call->outcome);
}

static void put_run(const struct tracer *tracer)
{
    const struct record *record = tracer->record;
    struct buf *out = tracer->out;

    open_span(tracer, &(struct span){"invoke_agent", tracer->agent, tracer->root, tracer->above,
                                     KIND_INTERNAL, record->events[0].at,
                                     record->events[record->event_count - 1].at});
    spans_put_attribute(out, "gen_ai.operation.name", "invoke_agent");
    spans_put_attribute(out, "gen_ai.agent.name", tracer->agent);
    spans_put_attribute(out, "gen_ai.conversation.id", record->family);
    put_label(out, "reprise.run.kind", record->kind);
    spans_put_attribute(out, "reprise.run.status", run_status_names[record->status]);
    put_count(out, "reprise.spans_left_out", tracer->left_out ? tracer->left_out : -1);
    close_span(out, record->status == RUN_FAILED ? record->finished : (struct json){0});
}

static bool is_own_reply(const struct journal_event *event)
{
    return (event->type == EVENT_MODEL_REPLIED || event->type == EVENT_RUN_PLANNED ||
            event->type == EVENT_STEP_REPAIRED) &&
           json_present(json_get(event->data, "usage")) &&
           !json_is(json_get(event->data, "source"), "journal");
}

int spans_write(struct db *db, const char *run, struct json models, struct buf *out,
                struct error *err)
{
    scoped_record struct record *record = journal_load(db, run, err);
    struct tracer tracer = {record, models, out, out->len + MAX_BYTES};

    if (!record || find_trace(db, &tracer, err) < 0)
        return -1;
    if (!tracer.sampled)
        return 0;
    span_id(run, "run", 0, tracer.root);
    json_copy(json_get(record->agent, "name"), tracer.agent, sizeof(tracer.agent));
    for (int64_t i = 0; i < record->event_count; i++)
        if (is_own_reply(&record->events[i]) && has_room(&tracer))
            put_chat(&tracer, i + 1);
    for (int i = 0; i < record->step_count; i++) {
        const struct step *step = record->steps[i];
        bool copied = json_is(json_get(step->outcome, "source"), "journal");
        if (!step->start.text || copied || !has_room(&tracer))
            continue;
        put_step(&tracer, step);
        for (int k = 0; k < step->call_count; k++)
            if (has_room(&tracer))
                put_call(&tracer, record->calls[step->first_call + k]);
    }
    put_run(&tracer);
    return 0;
}
