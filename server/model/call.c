/* One call to a model: its attempts, the waits between them, and the limits on a response. */
#include "server/model/registry.h"

#include "base/clock.h"
#include "base/io/http_client.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/model/cost.h"
#include "server/model/retry.h"

#include <event2/event.h>
#include <inttypes.h>
#include <string.h>

#define DOCUMENT_MAX (32 * MIB) /* One event, or a response that is not a stream. */
#define STREAM_MAX (512 * MIB)
#define ERROR_BODY_MAX (64 * KIB)
/* How long a server may keep a response open after its last event, and after the end of the text,
 * when only the usage is to come. */
#define LINGER_ENDED_MS 250
#define LINGER_FINISHED_MS 5000
/* A shorter key, such as "test", may well be a word of the reply. */
#define SHORTEST_KEY_IN_REPLY 16

/* One request and its response. */
struct attempt {
    struct http_transfer *transfer;
    int revision; /* Of the parameters that were sent. */
    struct sse stream;
    bool streaming;
    struct buf body; /* Kept until an event shows that this is a stream, whatever its label. */
    size_t received;
    size_t shown; /* Bytes of the text that the watcher has had. */
    int64_t linger_ms;
    struct answer answer;
};

struct model_call {
    struct models *models;
    struct model *model; /* NULL if the name is unknown. */
    char *name;
    char *request, *run;
    struct prompt prompt; /* Borrows `request`. */
    void (*watch)(void *arg, const char *text, size_t len);
    model_done *done;
    void *arg;
    struct event *timer; /* Starts the next attempt, or ends one that lingers. */
    int attempts, retries;
    struct ticket ticket;
    struct json reply_schema; /* As asked for; a model's rejection clears only the prompt's. */
    char *first_failure;      /* Set once a fallback has taken over. */
    struct attempt attempt;
};

static void attempt_reset(struct attempt *attempt)
{
    sse_free(&attempt->stream);
    buf_free(&attempt->body);
    answer_reset(&attempt->answer);
    *attempt = (struct attempt){.stream.limit = DOCUMENT_MAX, .answer = attempt->answer};
}

void model_cancel(struct model_call *call)
{
    if (!call)
        return;
    http_cancel(call->attempt.transfer);
    gate_leave(&call->ticket);
    free(call->first_failure);
    attempt_reset(&call->attempt);
    event_free(call->timer);
    free(call->request);
    free(call->run);
    free(call->name);
    free(call);
}

static void fail(struct model_call *call, const struct error *err)
{
    call->done(call->arg, NULL, err);
    model_cancel(call);
}

/* Where the text from `from` stops being safe to show: at a key, or what may become one. */
static size_t before_secret(const struct secrets *secrets, const struct buf *text, size_t from)
{
    for (size_t at = from; at < text->len; at++)
        for (size_t i = 0; i < secrets->count; i++) {
            const char *key = secrets->values[i];
            if (key[0] != text->data[at])
                continue;
            size_t len = strlen(key), left = text->len - at;
            if (len >= SHORTEST_KEY_IN_REPLY &&
                memcmp(text->data + at, key, len < left ? len : left) == 0)
                return at;
        }
    return text->len;
}

/* Text from a key or a broken character on waits until the reply is `whole`, and so is clean. */
static void show_text(struct model_call *call, bool whole)
{
    const struct buf *text = &call->attempt.answer.text.text;
    size_t from = call->attempt.shown, end = from, step;
    uint32_t character;

    if (!call->watch)
        return;
    size_t limit = whole ? text->len : before_secret(&call->model->endpoint.secrets, text, from);
    while (end < limit && (step = utf8_decode(text->data + end, limit - end, &character)))
        end += step;
    call->attempt.shown = end;
    if (end > from)
        call->watch(call->arg, text->data + from, end - from);
}

static void succeed(struct model_call *call)
{
    struct answer *answer = &call->attempt.answer;
    const struct secrets *secrets = &call->model->endpoint.secrets;
    scoped_buf struct buf calls = {0};
    scoped_buf struct buf echo = {0};

    for (size_t i = 0; i < answer->part_count; i++)
        secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &answer->parts[i].text.text);
    answer_finish(answer, &calls);
    call->model->provider->write_echo(call->model, answer, &echo);
    secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &calls);
    secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &echo);
    secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &answer->text.text);
    secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &answer->reasoning.text);
    show_text(call, true);
    struct model_reply reply = {
        .text = answer->text.text,
        .reasoning = answer->reasoning.text,
        .finish_reason = answer->refused ? "content_filter" : answer->finish_reason,
        .input_tokens = answer->input_tokens,
        .output_tokens = answer->output_tokens,
        .attempts = call->attempts,
        .tool_calls = calls,
        .echo = echo,
        .cached_tokens = answer->cached_tokens,
        .cost_usd = cost_of(&call->model->price, &call->prompt, answer),
        .model = call->model->name,
    };
    call->done(call->arg, &reply, NULL);
    model_cancel(call);
}

static bool within_limits(struct attempt *attempt)
{
    struct answer *answer = &attempt->answer;

    if (answer_size(answer) > MODEL_MAX_TEXT_MIB * MIB ||
        attempt->received > (attempt->streaming ? STREAM_MAX : DOCUMENT_MAX))
        answer_fail(answer, FAULT_PERMANENT, "the reply is too long; the limit is 8 MiB of text");
    return !answer->fault;
}

static bool on_event(void *arg, const struct sse_event *event)
{
    struct model_call *call = arg;
    struct attempt *attempt = &call->attempt;

    attempt->streaming = true;
    buf_free(&attempt->body);
    if (!attempt->answer.ended)
        call->model->provider->read_event(call->model, event, &attempt->answer);
    return within_limits(attempt);
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct model_call *call = arg;
    struct attempt *attempt = &call->attempt;
    struct answer *answer = &attempt->answer;
    size_t size_before = answer_size(answer);

    attempt->received += len;
    if (!attempt->streaming)
        buf_add(&attempt->body, bytes, len);
    if (http_status(transfer) / 100 != 2)
        return attempt->received < ERROR_BODY_MAX;
    if (sse_feed(&attempt->stream, bytes, len, on_event, call) == SSE_TOO_LARGE)
        attempt->received = STREAM_MAX + 1;
    show_text(call, false);
    int64_t linger_ms = answer->ended ? LINGER_ENDED_MS : LINGER_FINISHED_MS;
    bool news = linger_ms != attempt->linger_ms || answer_size(answer) != size_before;
    if (answer->finish_reason && news) {
        attempt->linger_ms = linger_ms;
        timer_start(call->timer, linger_ms);
    }
    return within_limits(attempt);
}

/* Leaves the answer whole or at fault. */
static void conclude(struct model_call *call, int status, const struct error *err)
{
    struct attempt *attempt = &call->attempt;
    struct answer *answer = &attempt->answer;

    /* The last event may lack its blank line. */
    if (!answer->fault && !err && status / 100 == 2)
        sse_feed(&attempt->stream, "\n\n", 2, on_event, call);
    if (answer->fault || answer->finish_reason)
        return;
    if (err && status < 300)
        answer_fail(answer, err->kind == ERR_INVALID ? FAULT_PERMANENT : FAULT_TRANSIENT,
                    err->message);
    else if (attempt->streaming)
        answer_fail(answer, FAULT_TRANSIENT, "the stream ended before the reply was complete");
    else
        call->model->provider->read_body(call->model, status, &attempt->body, answer);
    within_limits(attempt);
}

static char *describe_fault(const struct model_call *call, const struct http_transfer *transfer)
{
    const struct model *model = call->model;
    const char *location = http_response_header(transfer, "Location");
    int status = http_status(transfer);
    scoped_buf struct buf redirect = {0};
    struct buf text = {0};

    if (status / 100 == 3 && location)
        buf_printf(&redirect, "redirects are not followed; correct base_url. This one is to %.*s",
                   (int)strcspn(location, "?#"), location);
    scoped_free char *words = secrets_excerpt(
        &model->endpoint.secrets, redirect.len ? &redirect : &call->attempt.answer.words);
    buf_printf(&text, "model \"%s\" at %s", model->name, model->endpoint.origin);
    if (status >= 300)
        buf_printf(&text, " answered HTTP %d", status);
    if (*words)
        buf_printf(&text, ": %s", words);
    if (!model->id && (status == 400 || status == 404 || status == 422))
        buf_puts(&text, " (no model was named; pass --model)");
    return buf_take(&text);
}

/* Whether the request can now be sent with other parameters. */
static bool adapt(struct model_call *call, const char *fault)
{
    struct model *model = call->model;
    const struct answer *answer = &call->attempt.answer;

    if (call->prompt.reply_schema.text && answer->blames_this_schema) {
        log_warn(call->run, "%s; asking without a schema for the reply", fault);
        model->refuses_schemas |= answer->blames_schemas;
        call->prompt.reply_schema = (struct json){0};
        return true;
    }
    /* Calls in flight together meet the same rejection, and only the first changes anything. */
    if (call->attempt.revision != model->revision)
        return answer->rejected || answer->fault == FAULT_PERMANENT;
    if (!answer->rejected || !model->provider->adapt(model, answer->rejected))
        return false;
    model->revision++;
    log_warn(call->run, "%s; no longer sending \"%s\"", fault, answer->rejected);
    return true;
}

/* The wait before the next attempt, or -1 with the call's error. */
static int64_t plan_retry(struct model_call *call, const struct http_transfer *transfer,
                          struct error *err)
{
    scoped_free char *fault = describe_fault(call, transfer);
    enum fault kind = call->attempt.answer.fault;
    const char *advice = http_response_header(transfer, "x-should-retry");
    int64_t wait = retry_asked_ms(http_response_header(transfer, "retry-after-ms"),
                                  http_response_header(transfer, "Retry-After"), clock_unix_ms());

    if (kind == FAULT_OVERFLOW)
        return error_set(err, ERR_TOO_LARGE, "context_overflow", "%s", fault);
    if (call->prompt.tools.text && call->attempt.answer.blames_tools)
        return error_set(err, ERR_UNPROCESSABLE, "model_error",
                         "%s (if it has no native tool calls, set \"native_tools\": false in "
                         "models.%s)",
                         fault, call->model->name);
    if (adapt(call, fault))
        return 0;
    if (advice && http_status(transfer) >= 400)
        kind = strcasecmp(advice, "true") == 0    ? FAULT_TRANSIENT
               : strcasecmp(advice, "false") == 0 ? FAULT_PERMANENT
                                                  : kind;
    if (kind == FAULT_PERMANENT)
        return error_set(err, ERR_UNPROCESSABLE, "model_error", "%s", fault);
    if (wait > RETRY_LONGEST_WAIT_MS)
        return error_set(err, ERR_UNAVAILABLE, "model_unavailable",
                         "%s (it asks for a wait of %" PRId64 " s)", fault, wait / 1000);
    if (call->retries >= call->model->max_retries)
        return error_set(err, ERR_UNAVAILABLE, "model_unavailable", "%s (after %d attempt%s)",
                         fault, call->attempts, call->attempts == 1 ? "" : "s");
    if (wait < 0)
        wait = retry_backoff_ms(call->retries);
    call->retries++;
    log_warn(call->run, "%s; retry %d of %" PRId64 " in %" PRId64 " ms", fault, call->retries,
             call->model->max_retries, wait);
    return wait;
}

/* Moves the call to the next model, or leaves `err` as the call's error. An overflow is the
 * caller's to mend. */
static bool fall_back(struct model_call *call, struct error *err)
{
    struct model *next = call->model->fallback;

    if (!next || call->attempt.answer.fault == FAULT_OVERFLOW) {
        if (call->first_failure)
            error_set(err, err->kind, err->code, "%s; it was the fallback after %s", err->message,
                      call->first_failure);
        return false;
    }
    log_warn(call->run, "%s; falling back on \"%s\"", err->message, next->name);
    if (!call->first_failure)
        call->first_failure = xstrdup(err->message);
    call->model = next;
    call->retries = 0;
    call->prompt.reply_schema = call->reply_schema;
    return true;
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *transfer_err)
{
    struct model_call *call = arg;
    struct error err = {0};

    call->attempt.transfer = NULL;
    gate_leave(&call->ticket);
    conclude(call, http_status(transfer), transfer_err);
    if (!call->attempt.answer.fault) {
        succeed(call);
        return;
    }
    int64_t wait = plan_retry(call, transfer, &err);
    if (wait < 0 && !fall_back(call, &err)) {
        fail(call, &err);
        return;
    }
    if (call->attempt.shown)
        call->watch(call->arg, NULL, 0);
    attempt_reset(&call->attempt);
    timer_start(call->timer, wait);
}

static void start_attempt(void *arg)
{
    struct model_call *call = arg;
    static const struct http_handlers handlers = {on_data, on_done};
    const struct model *model = call->model;
    scoped_buf struct buf body = {0};

    if (model->refuses_schemas)
        call->prompt.reply_schema = (struct json){0};
    model->provider->write_request(model, &call->prompt, &body);
    struct http_outgoing request = {
        .method = "POST",
        .url = model->endpoint.url,
        .headers = (const char *const *)model->endpoint.headers,
        .body = body.data,
        .body_len = body.len,
        .timeout_ms = model->timeout_ms,
        .patient = true,
    };
    call->attempts++;
    call->attempt.revision = model->revision;
    call->attempt.transfer = http_start(call->models->client, &request, &handlers, call);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct model_call *call = arg;
    struct error err;

    if (call->attempt.transfer) {
        succeed(call);
        return;
    }
    if (!call->model && !(call->model = models_find(call->models, call->name, &err))) {
        fail(call, &err);
        return;
    }
    struct model *owner = call->model->alias_of ? call->model->alias_of : call->model;
    gate_enter(&owner->gate, call->models->base, &call->ticket);
}

struct model_call *model_start(struct models *models, const char *project, const char *name,
                               struct json request, model_done *done, void *arg)
{
    struct model_call *call = xalloc(sizeof(*call));
    char *copy = xmemdup(request.text, request.len);

    request.text = copy;
    struct json tools = json_get(request, "tools"), schema = json_get(request, "reply_schema");
    *call = (struct model_call){
        .models = models,
        .name = xstrdup(name),
        .request = copy,
        .run = json_strdup(json_get(request, "run")),
        .prompt.messages = json_get(request, "messages"),
        .prompt.tools = json_at(tools, 0).text ? tools : (struct json){0},
        .ticket = {project, start_attempt, call},
        .reply_schema = json_present(schema) ? schema : (struct json){0},
        .done = done,
        .arg = arg,
        .timer = evtimer_new(models->base, on_timer, call),
    };
    call->prompt.reply_schema = call->reply_schema;
    attempt_reset(&call->attempt);
    event_active(call->timer, EV_TIMEOUT, 0);
    return call;
}

void model_watch_text(struct model_call *call, void (*fn)(void *arg, const char *text, size_t len))
{
    call->watch = fn;
}
