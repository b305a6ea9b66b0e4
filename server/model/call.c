/* One call to a model: its attempts, the waits between them, and the limits on a response. */
#include "server/model/registry.h"

#include "base/clock.h"
#include "base/io/timer.h"
#include "base/log.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/model/adapt.h"
#include "server/model/cloud/google_token.h"
#include "server/model/cost.h"
#include "server/model/echo.h"
#include "server/model/image_limits.h"
#include "server/model/retry.h"
#include "server/model/tool_offer.h"

#include <event2/event.h>
#include <inttypes.h>
#include <string.h>

#define DOCUMENT_MAX (32 * MIB) /* One event, or a response that is not a stream. */
#define STREAM_MAX (512 * MIB)
#define ERROR_BODY_MAX (64 * KIB)
#define TOKEN_TIMEOUT_MS 30000
/* How long a server may keep a response open after its last event, and after the end of the text,
 * when only the usage is to come. */
#define LINGER_ENDED_MS 250
#define LINGER_FINISHED_MS 5000
/* A shorter key, such as "test", may well be a word of the reply. */
#define SHORTEST_KEY_IN_REPLY 16

/* One request and its response. */
struct attempt {
    struct http_transfer *transfer;
    /* The model's, when the request was written. Both are NULL or 0 while a token is fetched. */
    const struct provider *provider;
    int revision;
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
    struct prompt asked;  /* Borrows `request`. */
    struct prompt prompt; /* The same, as it is sent to this model. May borrow `fitted`. */
    struct buf fitted;
    bool may_fall_back, renewed_token;
    int64_t input_estimate;
    struct model_spending discarded;
    void (*watch)(void *arg, const char *text, size_t len);
    model_done *done;
    void *arg;
    struct event *timer; /* Starts the next attempt, or ends one that lingers. */
    int attempts, retries;
    struct ticket ticket;
    char *first_failure; /* Set once a fallback has taken over. */
    bool met_outage;     /* One of the models that were asked is down. */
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
    buf_free(&call->fitted);
    free(call->request);
    free(call->run);
    free(call->name);
    call->models->calls--;
    free(call);
}

struct model_spending model_spent(const struct model_call *call)
{
    struct model_spending total = call->discarded;

    if (call->model)
        cost_add(&total, call->model, call->input_estimate, &call->attempt.answer);
    return total;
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
    struct model_spending spent = {0};

    if (call->model->api_trial == API_ON_TRIAL && call->attempt.provider == &responses_provider)
        call->model->api_trial = API_SETTLED;
    cost_add(&spent, call->model, call->input_estimate, answer);
    tool_restore_names(call->prompt.tools, answer);
    for (size_t i = 0; i < answer->part_count; i++)
        secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &answer->parts[i].text.text);
    answer_finish(answer, &calls);
    echo_write(call->model, call->attempt.provider, &call->prompt, answer, &echo);
    secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &calls);
    secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &echo);
    secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &answer->text.text);
    secrets_scrub(secrets, SHORTEST_KEY_IN_REPLY, &answer->reasoning.text);
    show_text(call, true);
    bool unfinished =
        answer->promises_more && !calls.len && strcmp(answer->finish_reason, "length") != 0;
    struct model_reply reply = {
        .text = answer->text.text,
        .reasoning = answer->reasoning.text,
        .finish_reason = unfinished ? "unfinished" : answer->finish_reason,
        .input_tokens = answer->input_tokens,
        .output_tokens = answer->output_tokens,
        .attempts = call->attempts,
        .discarded = call->discarded,
        .streamed = call->attempt.streaming,
        .tool_calls = calls,
        .echo = echo,
        .cached_tokens = answer->cached_tokens,
        .cost_usd = spent.cost_usd,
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
        attempt->provider->read_event(call->model, event, &attempt->answer);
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
    if (http_status(transfer) / 100 != 2 || !attempt->provider)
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
        attempt->provider->read_body(call->model, status, &attempt->body, answer);
    within_limits(attempt);
}

/* `transfer` is NULL, here and below, for a response that was not waited out. */
static const char *header_of(const struct http_transfer *transfer, const char *name)
{
    return transfer ? http_response_header(transfer, name) : NULL;
}

static int status_of(const struct http_transfer *transfer)
{
    return transfer ? http_status(transfer) : 200;
}

static char *describe_fault(const struct model_call *call, const struct http_transfer *transfer)
{
    const struct model *model = call->model;
    const char *location = header_of(transfer, "Location");
    int status = call->attempt.provider ? status_of(transfer) : 0;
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
    if (!model->id && call->attempt.answer.fault != FAULT_OVERFLOW &&
        (status == 400 || status == 404 || status == 422))
        buf_puts(&text, " (no model was named; pass --model)");
    return buf_take(&text);
}

/* Whether the request can now be sent in another form. */
static bool adapt(struct model_call *call, int status, const char *fault)
{
    struct attempt *attempt = &call->attempt;

    if (!attempt->provider)
        return false;
    if (status == 401 && call->model->google && !call->renewed_token) {
        google_token_discard(call->model->google);
        return call->renewed_token = true;
    }
    scoped_free char *change = adapt_request(&(struct rejection){
        call->model, &call->prompt, &attempt->answer, attempt->revision, status});
    if (change && *change)
        log_warn(call->run, "%s; %s", fault, change);
    return change;
}

/* Fills `err`, and returns -1, if asking the same again would not help. */
static int check_retry(const struct model_call *call, const struct http_transfer *transfer,
                       const char *fault, struct error *err)
{
    const struct answer *answer = &call->attempt.answer;
    const char *advice = status_of(transfer) >= 400 ? header_of(transfer, "x-should-retry") : NULL;
    bool lasting = answer->fault == FAULT_PERMANENT;

    if (answer->fault == FAULT_OVERFLOW)
        return error_set(err, ERR_TOO_LARGE, "context_overflow", "%s", fault);
    if (answer->fault == FAULT_REFUSAL)
        return error_set(err, ERR_UNPROCESSABLE, "model_refused", "%s", fault);
    /* A model that keeps writing nonsense is not one to wait for. */
    if (answer->fault == FAULT_BAD_SAMPLE)
        return call->retries < call->model->max_retries
                   ? 0
                   : error_set(err, ERR_UNPROCESSABLE, "model_error", "%s (after %d attempt%s)",
                               fault, call->attempts, call->attempts == 1 ? "" : "s");
    if (answer->complaint == COMPLAINT_OTHER_API)
        return error_set(err, ERR_UNPROCESSABLE, "model_error",
                         "%s (it needs \"api\": \"responses\" in models.%s, and a base_url that "
                         "has that API)",
                         fault, call->model->name);
    if (call->prompt.tools.text && answer->blames_tools)
        return error_set(err, ERR_UNPROCESSABLE, "model_error",
                         "%s (if it has no native tool calls, set \"native_tools\": false in "
                         "models.%s)",
                         fault, call->model->name);
    if (advice && strcasecmp(advice, lasting ? "true" : "false") == 0)
        lasting = !lasting;
    return lasting ? error_set(err, ERR_UNPROCESSABLE, "model_error", "%s", fault) : 0;
}

/* The wait before the next attempt, or -1 with the call's error. */
static int64_t plan_retry(struct model_call *call, const struct http_transfer *transfer,
                          struct error *err)
{
    const struct answer *answer = &call->attempt.answer;
    scoped_free char *fault = describe_fault(call, transfer);
    int64_t wait = retry_asked_ms(header_of(transfer, "retry-after-ms"),
                                  header_of(transfer, "Retry-After"), clock_unix_ms());

    if (adapt(call, status_of(transfer), fault))
        return 0;
    if (check_retry(call, transfer, fault, err) < 0)
        return -1;
    if (wait < 0 && (answer->wait_ms || answer->fault == FAULT_BAD_SAMPLE))
        wait = answer->wait_ms;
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
 * caller's to mend, and a refusal is the model's answer. */
static bool fall_back(struct model_call *call, struct error *err)
{
    struct model *next = call->may_fall_back ? call->model->fallback : NULL;
    enum fault fault = call->attempt.answer.fault;
    bool is_final = fault == FAULT_OVERFLOW || fault == FAULT_REFUSAL;

    call->met_outage |= err->kind == ERR_UNAVAILABLE;
    if (!next || is_final) {
        /* A fallback that cannot help must not end a run that would have waited without it. */
        if (call->met_outage && !is_final)
            error_set(err, ERR_UNAVAILABLE, "model_unavailable", "%s", err->message);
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
    call->renewed_token = false;
    call->prompt = call->asked;
    return true;
}

/* Ends the attempt, whose answer is whole or at fault. */
static void settle(struct model_call *call, const struct http_transfer *transfer)
{
    struct error err = {0};

    http_cancel(call->attempt.transfer);
    call->attempt.transfer = NULL;
    gate_leave(&call->ticket);
    answer_judge(&call->attempt.answer);
    if (!call->attempt.answer.fault) {
        succeed(call);
        return;
    }
    call->discarded = model_spent(call);
    int64_t wait = plan_retry(call, transfer, &err);
    bool goes_on = wait >= 0 || fall_back(call, &err);
    if (call->attempt.shown)
        call->watch(call->arg, NULL, 0);
    attempt_reset(&call->attempt);
    if (goes_on)
        timer_start(call->timer, wait);
    else
        fail(call, &err);
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct model_call *call = arg;

    call->attempt.transfer = NULL;
    conclude(call, http_status(transfer), err);
    settle(call, transfer);
}

static void send_request(struct model_call *call)
{
    static const struct http_handlers handlers = {on_data, on_done};
    const struct model *model = call->model;
    scoped_buf struct buf body = {0};

    if (model->refuses_schemas)
        call->prompt.reply_schema = (struct json){0};
    if (model->quirks & QUIRK_IMAGE_LIMITS)
        call->prompt.messages = image_limits_apply(call->asked.messages, &call->fitted);
    model->provider->write_request(model, &call->prompt, &body);
    struct http_outgoing request = {
        .method = "POST",
        .url = model->endpoint.url,
        .headers = (const char *const *)model->endpoint.headers,
        .body = body.data,
        .body_len = body.len,
        .timeout_ms = model->timeout_ms,
        .patient = true,
        .aws = model->aws,
    };
    call->attempt.provider = model->provider;
    call->attempt.revision = model->revision;
    call->attempt.transfer = http_start(call->models->client, &request, &handlers, call);
}

static void on_token(void *arg, struct http_transfer *transfer, const struct error *err)
{
    struct model_call *call = arg;
    struct attempt *attempt = &call->attempt;

    attempt->transfer = NULL;
    if (err) {
        answer_fail(&attempt->answer, err->kind == ERR_INVALID ? FAULT_PERMANENT : FAULT_TRANSIENT,
                    "cannot fetch a token for it: ");
        buf_puts(&attempt->answer.words, err->message);
    } else {
        google_token_read(call->model->google, http_status(transfer), &attempt->body,
                          &attempt->answer);
    }
    if (attempt->answer.fault) {
        settle(call, transfer);
        return;
    }
    attempt_reset(attempt);
    send_request(call);
}

static void start_attempt(void *arg)
{
    static const struct http_handlers handlers = {on_data, on_token};
    struct model_call *call = arg;
    const struct google_token *token = call->model->google;
    scoped_buf struct buf form = {0};
    struct http_outgoing request = {
        .method = "POST", .timeout_ms = TOKEN_TIMEOUT_MS, .patient = true};

    call->attempts++;
    if (!token || !google_token_is_due(token)) {
        send_request(call);
        return;
    }
    request.url = google_token_request(token, &form);
    request.body = form.data;
    request.body_len = form.len;
    call->attempt.transfer = http_start(call->models->client, &request, &handlers, call);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct model_call *call = arg;
    struct error err;

    if (call->attempt.transfer) {
        settle(call, NULL);
        return;
    }
    if (!call->model && !(call->model = models_find(call->models, call->name, &err))) {
        fail(call, &err);
        return;
    }
    struct model *owner = call->model->alias_of ? call->model->alias_of : call->model;
    gate_enter(&owner->gate, call->models->base, &call->ticket);
}

/* In one pass, since to find each member would pass over all the messages. */
static void read_request(struct model_call *call, struct json request)
{
    json_each_member (key, value, request) {
        if (json_is(key, "run") && !call->run)
            call->run = json_strdup(value);
        else if (json_is(key, "messages"))
            call->asked.messages = value;
        else if (json_is(key, "tools") && json_at(value, 0).text)
            call->asked.tools = value;
        else if (json_is(key, "reply_schema") && json_present(value))
            call->asked.reply_schema = value;
        else if (json_is(key, "stop"))
            call->asked.stop = value;
        else if (json_is(key, "fallback"))
            call->may_fall_back = !json_same(value, JSON_LITERAL("false"));
    }
}

struct model_call *model_start(struct models *models, const char *project, const char *name,
                               struct json request, model_done *done, void *arg)
{
    struct model_call *call = xalloc(sizeof(*call));
    char *copy = xmemdup(request.text, request.len);

    models->calls++;
    *call = (struct model_call){
        .models = models,
        .name = xstrdup(name),
        .request = copy,
        .may_fall_back = true,
        .ticket = {project, start_attempt, call},
        .done = done,
        .arg = arg,
        .timer = evtimer_new(models->base, on_timer, call),
    };
    read_request(call, (struct json){copy, request.len});
    call->prompt = call->asked;
    call->input_estimate = cost_estimate_input(&call->asked);
    attempt_reset(&call->attempt);
    event_active(call->timer, EV_TIMEOUT, 0);
    return call;
}

void model_watch_text(struct model_call *call, void (*fn)(void *arg, const char *text, size_t len))
{
    call->watch = fn;
}
