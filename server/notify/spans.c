#include "server/notify/spans.h"

#include "base/json/tree.h"
#include "base/mem.h"
#include "server/journal/record.h"
#include "server/request/traceparent.h"
#include "storage/tables/journal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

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
    struct sampler sampler;
    struct buf *out;
    size_t limit;
    int64_t left_out;
    char trace[TRACE_DIGITS + 1];
    char root[SPAN_DIGITS + 1], above[SPAN_DIGITS + 1]; /* The run's span, and its parent or "". */
    bool sampled;
    char agent[LABEL_SIZE];
};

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

/* From 0 up to 1, by the id's lower half, so that a trace's runs are sampled alike. */
static double fraction_of(const char *trace)
{
    return (double)(strtoull(trace + TRACE_DIGITS / 2, NULL, 16) >> 11) / 0x1p53;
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
    if (continues && tracer->sampler.follows_caller)
        tracer->sampled = strtol(ancestor.traceparent + FLAGS_AT, NULL, 16) & 1;
    else
        tracer->sampled = fraction_of(tracer->trace) < tracer->sampler.ratio;
    return 0;
}

static void add_typed(cJSON *attributes, const char *key, const char *type, cJSON *value)
{
    cJSON_AddItemToArray(
        attributes, TREE_OBJECT({"key", tree_string(key)}, {"value", TREE_OBJECT({type, value})}));
}

static void add_text(cJSON *attributes, const char *key, const char *value)
{
    if (*value)
        add_typed(attributes, key, "stringValue", tree_string(value));
}

static void add_label(cJSON *attributes, const char *key, struct json value)
{
    char text[LABEL_SIZE];

    add_text(attributes, key, json_copy(value, text, sizeof(text)));
}

/* Nothing if it is negative. */
static void add_count(cJSON *attributes, const char *key, int64_t value)
{
    if (value >= 0)
        add_typed(attributes, key, "intValue", tree_printf("%" PRId64, value));
}

struct span {
    const char *operation, *subject;
    const char *id, *parent;
    enum span_kind kind;
    int64_t start, end;
    struct json outcome;
};

/* Frees `attributes`. Each span is written at once, as its tree is many times its text's size. */
static void put_span(const struct tracer *tracer, cJSON *attributes, struct span span)
{
    /* Of an error, only the code goes out: its message may quote the run's data. */
    struct json error = json_get(span.outcome, "error");
    cJSON *status = json_present(error) ? TREE_OBJECT({"code", tree_int(STATUS_ERROR)}) : NULL;

    add_text(attributes, "reprise.run.id", tracer->record->id);
    add_label(attributes, "error.type", json_get(error, "code"));
    cJSON *tree = TREE_OBJECT(
        {"traceId", tree_string(tracer->trace)}, {"spanId", tree_string(span.id)},
        {"parentSpanId", tree_string(span.parent)}, {"kind", tree_int(span.kind)},
        {"name", tree_printf("%s%s%s", span.operation, *span.subject ? " " : "", span.subject)},
        {"startTimeUnixNano", tree_printf("%" PRId64 "000000", span.start)},
        {"endTimeUnixNano", tree_printf("%" PRId64 "000000", MAX(span.start, span.end))},
        {"attributes", attributes}, {"status", status});
    tree_put(tracer->out, NULL, tree);
}

static bool has_room(struct tracer *tracer)
{
    bool room = tracer->out->len < tracer->limit;

    tracer->left_out += !room;
    return room;
}

/* The conventions' name for the provider, where that is not the preset's. */
static void add_provider(cJSON *attributes, struct json model)
{
    static const char *const names[][2] = {
        {"azure", "azure.ai.openai"},       {"bedrock", "aws.bedrock"}, {"gemini", "gcp.gemini"},
        {"vertex", "gcp.vertex_ai"},        {"mistral", "mistral_ai"},  {"xai", "x_ai"},
        {"bedrock-runtime", "aws.bedrock"},
    };
    char preset[LABEL_SIZE];
    const char *name = json_copy(json_get(model, "provider"), preset, sizeof(preset));

    for (size_t i = 0; i < countof(names); i++)
        if (strcmp(preset, names[i][0]) == 0)
            name = names[i][1];
    add_text(attributes, "gen_ai.provider.name", *name ? name : "reprise");
}

static void put_chat(const struct tracer *tracer, int64_t seq)
{
    const struct journal_event *event = &tracer->record->events[seq - 1];
    struct json usage = json_get(event->data, "usage");
    char name[LABEL_SIZE], asked[LABEL_SIZE], id[SPAN_DIGITS + 1];
    struct json model =
        json_get(tracer->models, json_copy(json_get(event->data, "model"), name, sizeof(name)));
    cJSON *attributes = cJSON_CreateArray();

    json_copy(json_get(model.text ? model : event->data, "model"), asked, sizeof(asked));
    add_text(attributes, "gen_ai.operation.name", "chat");
    add_provider(attributes, model);
    add_text(attributes, "gen_ai.request.model", asked);
    add_count(attributes, "gen_ai.usage.input_tokens",
              json_int(json_get(usage, "input_tokens"), -1));
    add_count(attributes, "gen_ai.usage.output_tokens",
              json_int(json_get(usage, "output_tokens"), -1));
    add_count(attributes, "gen_ai.usage.cache_read.input_tokens",
              json_int(json_get(usage, "cached_tokens"), -1));
    add_count(attributes, "reprise.step", json_int(json_get(event->data, "step"), -1));
    put_span(tracer, attributes,
             (struct span){"chat", asked, span_id(tracer->record->id, "event", seq, id),
                           tracer->root, KIND_CLIENT,
                           event->at - json_int(json_get(event->data, "ms"), 0), event->at});
}

static void put_step(const struct tracer *tracer, const struct step *step)
{
    char id[SPAN_DIGITS + 1];
    cJSON *attributes = cJSON_CreateArray();

    add_count(attributes, "reprise.step", step->number);
    put_span(tracer, attributes,
             (struct span){"execute_step", "",
                           span_id(tracer->record->id, "step", step->number, id), tracer->root,
                           KIND_INTERNAL, step->started_at, step->finished_at, step->outcome});
}

static void put_call(struct tracer *tracer, const struct call *call)
{
    const char *run = tracer->record->id;
    char target[LABEL_SIZE], id[SPAN_DIGITS + 1], step[SPAN_DIGITS + 1];
    cJSON *attributes = cJSON_CreateArray();

    add_text(attributes, "gen_ai.operation.name", "execute_tool");
    add_text(attributes, "gen_ai.tool.name", json_copy(call->target, target, sizeof(target)));
    add_text(attributes, "reprise.call.effect", call->write ? "write" : "read");
    add_text(attributes, "reprise.call.status", call_status_names[call->status]);
    add_text(attributes, "reprise.call.source", call->from_journal ? "journal" : "live");
    put_span(tracer, attributes,
             (struct span){"execute_tool", target, span_id(run, "call", call->number, id),
                           span_id(run, "step", call->step->number, step), KIND_INTERNAL,
                           call->started_at, call->finished_at, call->outcome});
}

static void put_run(const struct tracer *tracer)
{
    const struct record *record = tracer->record;
    scoped_free char *name = json_strdup(json_get(record->agent, "model"));
    bool asks_model = name && json_present(record->prompt);
    struct json model = asks_model ? json_get(tracer->models, name) : (struct json){0};
    cJSON *attributes = cJSON_CreateArray();

    add_text(attributes, "gen_ai.operation.name", "invoke_agent");
    add_provider(attributes, model);
    add_label(attributes, "gen_ai.request.model", json_get(model, "model"));
    add_text(attributes, "gen_ai.agent.name", tracer->agent);
    add_text(attributes, "gen_ai.conversation.id", record->family);
    add_label(attributes, "reprise.run.kind", record->kind);
    add_text(attributes, "reprise.run.status", run_status_names[record->status]);
    add_count(attributes, "reprise.spans_left_out", tracer->left_out ? tracer->left_out : -1);
    put_span(tracer, attributes,
             (struct span){"invoke_agent", tracer->agent, tracer->root, tracer->above,
                           KIND_INTERNAL, record->events[0].at,
                           record->events[record->event_count - 1].at,
                           record->status == RUN_FAILED ? record->finished : (struct json){0}});
}

static bool is_own_reply(const struct journal_event *event)
{
    return (event->type == EVENT_MODEL_REPLIED || event->type == EVENT_RUN_PLANNED ||
            event->type == EVENT_STEP_REPAIRED) &&
           json_present(json_get(event->data, "usage")) &&
           !json_is(json_get(event->data, "source"), "journal");
}

int spans_write(struct db *db, const char *run, struct json models, struct sampler sampler,
                struct buf *spans, struct error *err)
{
    scoped_record struct record *record = journal_load(db, run, err);
    struct tracer tracer = {record, models, sampler, spans, spans->len + MAX_BYTES};

    if (!record || find_trace(db, &tracer, err) < 0)
        return -1;
    if (!tracer.sampled)
        return 0;
    span_id(run, "run", 0, tracer.root);
    json_copy(json_get(record->agent, "name"), tracer.agent, sizeof(tracer.agent));
    for (int64_t i = 0; i < record->event_count; i++)
        if (is_own_reply(&record->events[i]) && has_room(&tracer))
            put_chat(&tracer, i + 1);
    for (int i = record->earlier.steps; i < record->step_count; i++) {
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

void spans_wrap(struct buf *spans, struct json resource)
{
    cJSON *attributes = cJSON_CreateArray();
    cJSON *scope = TREE_OBJECT({"scope", TREE_OBJECT({"name", tree_string("reprise")},
                                                     {"version", tree_string(REPRISE_VERSION)})},
                               {"spans", tree_array_of(cJSON_CreateRaw(spans->data))});

    json_each_member (key, value, resource) {
        scoped_free char *name = json_strdup(key);
        scoped_free char *text = json_strdup(value);
        add_text(attributes, name, text);
    }
    cJSON *all = TREE_OBJECT({"resource", TREE_OBJECT({"attributes", attributes})},
                             {"scopeSpans", tree_array_of(scope)});
    buf_truncate(spans, 0);
    tree_put(spans, NULL, TREE_OBJECT({"resourceSpans", tree_array_of(all)}));
}
