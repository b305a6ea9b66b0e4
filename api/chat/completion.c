#include "api/chat/chat.h"

#include "api/chat/claim.h"
#include "api/reply.h"
#include "api/run_wait.h"
#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/cluster/cluster.h"
#include "server/http/problem.h"
#include "server/http/stream.h"
#include "server/runner/live.h"

#include <string.h>

#define MAX_UNSENT (256 * KIB)
/* In which OpenAI's SDKs say how often they have sent the request before. */
#define RETRY_COUNT_HEADER "X-Stainless-Retry-Count"

struct chat {
    struct api *api;
    struct request *request;
    struct stream *stream; /* If there is one, it owns the request. */
    struct caller caller;
    struct chat_options options;
    struct buf order; /* The run that the request stands for. */
    char identity[DIGEST_SIZE];
    struct chat_claim *claim;
    char *model, *run;
    int64_t created;
    struct run_wait *wait;
    struct live_listener *listener;
    struct buf unsent; /* What the model has written since the client last kept up. */
    int64_t step;      /* Of the last of that; 0 before any, and -1 after a retry. */
};

void chat_error_extra(struct buf *out, const struct error *err)
{
    int status = problem_status(err);

    json_open(out, "error", '{');
    json_put_str(out, "message", err->message);
    json_put_str(out, "type",
                 status >= 500   ? "server_error"
                 : status == 429 ? "rate_limit_error"
                 : status == 422 ? "run_error"
                                 : "invalid_request_error");
    json_put_str(out, "param", *err->field ? err->field : NULL);
    json_put_str(out, "code", err->code);
    json_close(out, '}');
}

static void chat_free(struct chat *chat)
{
    live_unlisten(chat->listener);
    buf_free(&chat->unsent);
    free(chat->model);
    free(chat->run);
    free(chat);
}

static void send_event(struct chat *chat, struct buf *event)
{
    json_close(event, '}');
    stream_send(chat->stream, 0, NULL, event->data, event->len);
    buf_free(event);
}

static void fail(struct chat *chat, const struct error *err)
{
    struct buf event = {0};

    if (!chat->stream) {
        request_fail(chat->request, err);
        return;
    }
    json_open(&event, NULL, '{');
    chat_error_extra(&event, err);
    send_event(chat, &event);
    stream_end(chat->stream);
}

/* Leaves the object and its "choices" open. */
static struct buf open_completion(const struct chat *chat)
{
    struct buf out = {0};

    json_open(&out, NULL, '{');
    json_put_str(&out, "id", chat->run);
    json_put_str(&out, "object", chat->stream ? "chat.completion.chunk" : "chat.completion");
    json_put_int(&out, "created", chat->created);
    json_put_str(&out, "model", chat->model);
    json_open(&out, "choices", '[');
    return out;
}

static void put_choice(struct buf *out, const char *key, const char *role, const char *member,
                       struct json text, const char *finish_reason)
{
    json_open(out, NULL, '{');
    json_put_int(out, "index", 0);
    json_open(out, key, '{');
    if (role)
        json_put_str(out, "role", role);
    json_put_optional(out, member, text);
    json_close(out, '}');
    json_put_null(out, "logprobs");
    json_put_str(out, "finish_reason", finish_reason);
    json_close(out, '}');
}

static void put_usage(struct buf *out, struct json run)
{
    int64_t input = json_int(json_get(json_get(run, "usage"), "input_tokens"), 0);
    int64_t output = json_int(json_get(json_get(run, "usage"), "output_tokens"), 0);

    json_open(out, "usage", '{');
    json_put_int(out, "prompt_tokens", input);
    json_put_int(out, "completion_tokens", output);
    json_put_int(out, "total_tokens", input + output);
    json_close(out, '}');
}

static void send_delta(struct chat *chat, const char *role, const char *member, struct json text,
                       const char *finish_reason)
{
    struct buf event = open_completion(chat);

    put_choice(&event, "delta", role, member, text, finish_reason);
    json_close(&event, ']');
    if (chat->options.include_usage)
        json_put_null(&event, "usage");
    send_event(chat, &event);
}

static void send_reasoning(void *arg)
{
    struct chat *chat = arg;
    scoped_buf struct buf text = {0};

    if (!chat->unsent.len)
        return;
    json_put_buf(&text, NULL, &chat->unsent);
    buf_free(&chat->unsent);
    send_delta(chat, NULL, "reasoning_content", json_of(&text), NULL);
}

/* Until the run ends, what the model writes may yet be dropped or refused, so it is not content. */
static void on_live(void *arg, const struct live_event *event)
{
    struct chat *chat = arg;
    int64_t step = json_int(json_get(event->data, "step"), 0);

    if (strcmp(event->type, "live.retry") == 0 && chat->step)
        chat->step = -1;
    if (strcmp(event->type, "live.token") != 0 || chat->unsent.len > MAX_UNSENT)
        return;
    if (chat->step && chat->step != step)
        buf_puts(&chat->unsent, "\n\n");
    chat->step = step;
    json_decode(json_get(event->data, "text"), &chat->unsent);
    if (!stream_busy(chat->stream))
        send_reasoning(chat);
}

/* What a chat needs of a run, with the answer as text and last, so that the loop only copies it. */
static int view_outcome(struct db *db, const struct view_query *query, struct buf *out,
                        struct error *err)
{
    scoped_buf struct buf run = {0}, text = {0};

    if (view_run(db, query, &run, err) < 0)
        return -1;
    struct json value = json_get(json_of(&run), "answer");
    if (json_type(value) == JSON_STRING)
        json_decode(value, &text);
    else
        json_minify(&text, value);
    json_open(out, NULL, '{');
    for (const char *const *key = FIELDS("status", "waiting", "error", "usage"); *key; key++)
        json_put(out, *key, json_get(json_of(&run), *key));
    json_put_optional(out, "sub_agent_waiting", json_get(json_of(&run), "sub_agent_waiting"));
    json_put_buf(out, "answer", &text);
    json_close(out, '}');
    return 0;
}

static void answer(struct chat *chat, struct json run)
{
    struct json text = json_get(run, "answer");
    scoped_buf struct buf out = open_completion(chat);

    if (!chat->stream)
        put_choice(&out, "message", "assistant", "content", text, "stop");
    json_close(&out, ']');
    put_usage(&out, run);
    if (!chat->stream) {
        json_close(&out, '}');
        request_reply_json(chat->request, 200, &out);
        return;
    }
    send_reasoning(chat);
    send_delta(chat, NULL, "content", text, NULL);
    send_delta(chat, NULL, "content", (struct json){0}, "stop");
    if (chat->options.include_usage)
        send_event(chat, &out);
    stream_send(chat->stream, 0, NULL, "[DONE]", strlen("[DONE]"));
    stream_end(chat->stream);
}

/* A run that waits is an error too: a program would take any content for the answer. */
static int require_answer(const char *id, struct json run, struct error *err)
{
    struct json status = json_get(run, "status"), below = json_get(run, "sub_agent_waiting");
    struct json waiting = json_get(below.text ? below : run, "waiting");
    scoped_free char *sub_agent = json_strdup(json_get(below, "run"));
    struct json error = json_get(run, "error"), question = json_get(waiting, "question");
    struct json matter = json_present(waiting) ? waiting : error;
    scoped_free char *why = json_strdup(question.text ? question : json_get(matter, "message"));
    char code[64];

    if (json_is(status, "succeeded"))
        return 0;
    bool for_signal = wait_need_of(json_get(waiting, "reason")) == NEEDS_SIGNAL;
    if (json_present(waiting))
        return error_set(err, ERR_UNPROCESSABLE, "run_waiting",
                         "%s%s%s is waiting (%s): %.600s\n%s in the run browser, or at "
                         "/v1/runs/%s/%s. Asking again would start another run.",
                         id, sub_agent ? "'s sub-agent " : "", sub_agent ?: "",
                         json_copy(json_get(waiting, "reason"), code, sizeof(code)), why ? why : "",
                         for_signal ? "Send it" : "Decide", sub_agent ?: id,
                         for_signal ? "signals" : "decisions");
    return error_set(err, ERR_UNPROCESSABLE, "run_failed", "%s ended with %s: %.800s", id,
                     json_copy(json_get(error, "code"), code, sizeof(code)), why ? why : "");
}

/* The server has failed the request, and its run goes on. */
static void release(struct chat *chat)
{
    /* Whoever forwarded it then asks the project's next holder. */
    if (!chat->stream && !cluster_holds(chat->api->cluster, chat->caller.project))
        request_set_header(chat->request, RETRY_HEADER, "true");
    chat_claim_release(chat->claim);
}

static void on_settled(void *arg, struct buf *run, const struct error *err)
{
    struct chat *chat = arg;
    struct error unanswered;

    if (err) {
        release(chat);
        fail(chat, err);
        chat_free(chat);
        return;
    }
    chat_claim_answer(chat->claim, chat->request);
    /* Once this has been delivered, the same request is another run. */
    if (!chat->stream)
        request_set_header(chat->request, RETRY_HEADER, "false");
    if (require_answer(chat->run, json_of(run), &unanswered) < 0)
        fail(chat, &unanswered);
    else
        answer(chat, json_of(run));
    chat_free(chat);
}

/* The connection has ended; or the request is let go or the server is stopping. */
static void abandon(void *arg)
{
    struct chat *chat = arg;
    struct error err;

    run_wait_cancel(chat->wait);
    if (chat->request->let_go || chat->api->stopping)
        release(chat);
    else
        chat_claim_hang_up(chat->claim, chat->request);
    error_set(&err, ERR_UNAVAILABLE, "shutting_down",
              chat->request->let_go
                  ? "a server is stopping, or the project is moving; %s goes on"
                  : "the server is shutting down; %s goes on when it starts again",
              chat->run);
    if (!chat->stream)
        request_fail(chat->request, &err);
    chat_free(chat);
}

/* Frees the chat if it cannot be held. */
static bool hold(struct chat *chat)
{
    static const struct stream_handlers handlers = {send_reasoning, abandon};

    if (chat->request->let_go || request_still_wanted(chat->request, IGNORE_ERROR) < 0 ||
        (!chat->options.stream && !request_hold(chat->request, abandon, chat))) {
        abandon(chat);
        return false;
    }
    if (!chat->options.stream)
        return true;
    chat->stream = stream_start(chat->api->base, chat->request, &handlers, chat);
    if (!chat->stream) {
        chat_claim_release(chat->claim);
        chat_free(chat);
        return false;
    }
    send_delta(chat, "assistant", "content", JSON_LITERAL("\"\""), NULL);
    chat->listener = live_listen(chat->api->live, chat->run, on_live, chat);
    return true;
}

static void on_claimed(void *arg, struct chat_claim *claim, const char *run,
                       const struct error *err)
{
    struct chat *chat = arg;
    struct error unknown;

    if (err) {
        error_set(&unknown, ERR_NOT_FOUND, "model_not_found",
                  "no stored agent is named \"%.100s\"; /v1/models lists them", chat->model);
        fail(chat, strcmp(err->code, "unknown_agent") == 0 ? &unknown : err);
        chat_free(chat);
        return;
    }
    chat->claim = claim;
    chat->run = xstrdup(run);
    request_set_header(chat->request, "Reprise-Run-Id", run);
    if (!hold(chat))
        return;
    chat->wait = run_wait_start(chat->api, chat->caller.project, chat->run, view_outcome, true,
                                on_settled, chat);
}

static int translate(void *arg, struct error *err)
{
    struct chat *chat = arg;
    scoped_buf struct buf sender = {0};
    struct json body;

    if (request_json(chat->request, &body, err) < 0)
        return -1;
    chat->model = json_strdup(json_get(body, "model"));
    if (chat_translate(body, &chat->options, &chat->order, err) < 0)
        return -1;
    json_open(&sender, NULL, '{');
    json_put_str(&sender, "key", chat->caller.key);
    json_put_str(&sender, "project", chat->caller.project);
    for (const char *const *name = FIELDS("user", "safety_identifier"); *name; name++)
        json_put_optional(&sender, *name, json_get(body, *name));
    json_close(&sender, '}');
    sha256_hex2(sender.data, sender.len, chat->order.data, chat->order.len, chat->identity);
    return 0;
}

static void on_translated(void *arg, const struct error *refusal)
{
    struct chat *chat = arg;
    scoped_buf struct buf body = chat->order;
    struct run_request order = {
        .body = json_of(&body), .author = chat->caller.name, .project = chat->caller.project};
    struct error err;

    if (refusal || request_still_wanted(chat->request, &err) < 0 ||
        read_idempotency_key(chat->request, &order.idempotency_key, &err) < 0) {
        fail(chat, refusal ? refusal : &err);
        chat_free(chat);
        return;
    }
    order.traceparent = request_header(chat->request, "traceparent");
    const char *retries = request_header(chat->request, RETRY_COUNT_HEADER);
    chat_claim_start(chat->api, &order, chat->identity,
                     retries && *retries >= '1' && *retries <= '9', on_claimed, chat);
}

int chat_complete(struct request *request, void *api, struct error *err)
{
    struct chat *chat = xnew(struct chat, api, request, .caller = request->caller,
                             .created = clock_unix_ms() / 1000);

    request_read_body(request, translate, on_translated, chat);
    return 0;
}
