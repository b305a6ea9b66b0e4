/* Code, commands and files in a sandbox. Each call is one step of its run, but that a command takes
 * one more each time that it lets another call go first. */
#include "api/e2b/handlers.h"

#include "api/e2b/replies.h"
#include "api/e2b/requests.h"
#include "api/next_step.h"
#include "base/clock.h"
#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/egress/credentials.h"
#include "server/http/router.h"
#include "server/http/stream.h"
#include "server/runner/runner.h"
#include "storage/store.h"

#include <inttypes.h>
#include <string.h>

/* Of output that a client has yet to take. */
#define MAX_BACKLOG (32 * MIB)

struct sdk_call;
/* Appends the step's code. Runs off the loop if the body is large. */
typedef int translator(struct sdk_call *call, struct buf *code, struct error *err);

struct sdk_call {
    struct api *api;
    struct request *request; /* Until it is answered, or the stream takes it. */
    const struct e2b_reply_form *form;
    translator *translate;
    struct caller caller;
    char *run, *origin;
    struct buf headers; /* What the translator needs of the request, besides its body. */
    struct buf decision;
    struct masking masking;
    struct credentials *credentials; /* The run's, with those masks. */
    int first_step;
    struct next_step *step;
    struct stream *stream;
    size_t backlog;
    int64_t skipped;
    struct event *patience; /* Once the step has waited for a person. */
    struct error wait;
};

static void call_free(struct sdk_call *call)
{
    next_step_leave(call->step);
    if (call->patience)
        event_free(call->patience);
    buf_free(&call->headers);
    buf_free(&call->decision);
    buf_free(&call->masking.masks);
    credentials_free(call->credentials);
    free(call->run);
    free(call->origin);
    free(call);
}

static void send_part(struct sdk_call *call, struct buf *part)
{
    call->backlog += part->len;
    stream_send_part(call->stream, part, false);
    buf_free(part);
}

static void fail(struct sdk_call *call, const struct error *err)
{
    struct buf part = {0};

    if (call->stream) {
        call->form->fail(&part, err);
        send_part(call, &part);
        stream_end(call->stream);
    } else {
        e2b_fail(call->request, err);
    }
    call_free(call);
}

static void on_accepted(void *arg, int number)
{
    struct sdk_call *call = arg;
    struct buf part = {0};

    if (!call->stream || call->first_step)
        return;
    call->first_step = number;
    call->form->begin(&part, number);
    send_part(call, &part);
}

static void send_text(struct sdk_call *call, const char *stream, struct buf *text)
{
    struct buf part = {0};

    if (call->stream && text->len) {
        call->form->output(&part, stream, text);
        send_part(call, &part);
    }
    buf_free(text);
}

static void report_skipped(struct sdk_call *call, const char *stream)
{
    struct buf text = {0};

    if (call->skipped)
        buf_printf(&text, "\n[%" PRId64 " bytes of output left out]\n", call->skipped);
    call->skipped = 0;
    send_text(call, stream, &text);
}

static void on_output(void *arg, struct json data)
{
    struct sdk_call *call = arg;
    const char *stream = json_is(json_get(data, "stream"), "stdout") ? "stdout" : "stderr";
    scoped_buf struct buf text = {0};

    json_decode(json_get(data, "text"), &text);
    credentials_unmask(call->credentials, &text);
    call->skipped += (uint32_t)json_int(json_get(data, "skipped"), 0);
    if (call->backlog > MAX_BACKLOG) {
        call->skipped += (int64_t)text.len;
        return;
    }
    report_skipped(call, stream);
    send_text(call, stream, &text);
}

static void on_drained(void *arg)
{
    ((struct sdk_call *)arg)->backlog = 0;
}

static void on_patience_ended(evutil_socket_t fd, short what, void *arg)
{
    struct sdk_call *call = arg;

    fail(call, &call->wait);
}

/* If the SDK gave up first, its error would not have the link. */
static void on_waiting(void *arg, const struct error *why)
{
    struct sdk_call *call = arg;
    struct buf text = {0};

    if (!why) {
        evtimer_del(call->patience);
        return;
    }
    call->wait = *why;
    buf_printf(&text, "%s\n", why->message);
    send_text(call, "stderr", &text);
    call->patience = call->patience ?: evtimer_new(call->api->base, on_patience_ended, call);
    timer_start(call->patience, call->form->patience_ms);
}

static void start_step(struct sdk_call *call);

static void follow_command(struct sdk_call *call)
{
    scoped_buf struct buf request = {0}, code = {0};

    buf_printf(&request, "{\"pid\":%d}", call->first_step);
    e2b_code_of_call(&code, "wait", json_of(&request), IGNORE_ERROR);
    call->decision = next_step_decision(&code);
    start_step(call);
}

static void on_done(void *arg, struct buf *rendered, const struct error *err)
{
    struct sdk_call *call = arg;

    call->step = NULL;
    if (err) {
        fail(call, err);
        return;
    }
    int status = e2b_take_status(rendered);
    if (call->stream) {
        report_skipped(call, "stderr");
        if (rendered->len)
            send_part(call, rendered);
        if (status == E2B_GOES_ON) {
            follow_command(call);
            return;
        }
        stream_end(call->stream);
    } else {
        request_reply(call->request, status, status == 200 ? call->form->type : "application/json",
                      rendered);
    }
    call_free(call);
}

static void start_step(struct sdk_call *call)
{
    static const struct next_step_handlers handlers = {on_accepted, on_output, on_waiting, on_done};
    const struct next_step_order order = {
        &call->caller,       call->run, call->origin,      call->form->render,
        &handlers,           call,      call->credentials, json_of(&call->masking.masks),
        call->first_step > 0};

    if (call->patience)
        evtimer_del(call->patience);
    call->step = next_step_start(call->api, &order, &call->decision);
}

/* Leaving is how the SDK times a cell out. A command has its own timeout, and may be left. */
static void on_closed(void *arg)
{
    struct sdk_call *call = arg;

    if (call->form == &e2b_cell_reply && !stream_request(call->stream)->let_go) {
        next_step_interrupt(call->step);
        call->step = NULL;
    }
    call_free(call);
}

static void on_released(void *arg)
{
    struct sdk_call *call = arg;
    struct error err;

    error_set(
        &err, ERR_UNAVAILABLE, "shutting_down",
        call->request->let_go
            ? "a server is stopping, or the project is moving; a step that has begun goes on"
            : "the server is shutting down; a step that has begun goes on when it starts again");
    fail(call, &err);
}

static int check_running(struct db *db, void *arg, struct error *err)
{
    const struct request *request = arg;
    struct e2b_sandbox sandbox;

    if (e2b_sandboxes_get(db, request->caller.project, query_get(&request->segments, "id"),
                          clock_unix_ms(), &sandbox, err) < 0)
        return -1;
    if (sandbox.paused)
        return error_set(err, ERR_NOT_FOUND, "sandbox_not_found",
                         "The sandbox %s was not found running: it is paused until connect()",
                         sandbox.run);
    return 0;
}

static int check_call(struct db *db, void *arg, struct error *err)
{
    struct sdk_call *call = arg;
    scoped_credentials struct credentials *held = NULL, *added = NULL;

    if (check_running(db, call->request, err) < 0 ||
        runner_read_credentials(db, call->api->runner, call->run, &held, err) < 0 ||
        credentials_add_masks(&added, held, json_of(&call->masking.masks), call->caller.name, err) <
            0)
        return -1;
    call->credentials = credentials_hold(added ?: held);
    return 0;
}

static void on_checked(void *arg, const struct error *refusal)
{
    static const struct stream_handlers handlers = {on_drained, on_closed};
    struct sdk_call *call = arg;
    struct api *api = call->api;

    if (refusal) {
        fail(call, refusal);
        return;
    }
    /* From here on, sending the request again could run the step again. */
    request_set_header(call->request, "Should-Retry", "false");
    if (call->form->begin) {
        call->stream = stream_start_as(call->form->type, api->base, call->request, &handlers, call);
        if (!call->stream) {
            call_free(call);
            return;
        }
    } else if (!request_hold(call->request, on_released, call)) {
        on_released(call);
        return;
    }
    start_step(call);
}

static int translate(void *arg, struct error *err)
{
    struct sdk_call *call = arg;
    scoped_buf struct buf code = {0};

    if (call->translate(call, &code, err) < 0)
        return -1;
    call->decision = next_step_decision(&code);
    return 0;
}

static void on_translated(void *arg, const struct error *refusal)
{
    struct sdk_call *call = arg;
    struct error err;

    if (refusal || request_still_wanted(call->request, &err) < 0)
        fail(call, refusal ?: &err);
    else
        store_lookup(call->api->store, call->caller.project, check_call, on_checked, call);
}

/* Takes the request and `headers`. */
static int begin(struct request *request, struct api *api, const struct e2b_reply_form *form,
                 translator *to_code, struct buf headers)
{
    struct sdk_call *call =
        xnew(struct sdk_call, api, request, form, to_code, request->caller,
             xstrdup(query_get(&request->segments, "id")), request_origin(request), headers,
             .masking = runner_masking(api->runner, request->caller.project, request->caller.name));

    request_read_body(request, translate, on_translated, call);
    return 0;
}

static int translate_cell(struct sdk_call *call, struct buf *code, struct error *err)
{
    struct json body;

    return request_json(call->request, &body, err) < 0
               ? -1
               : e2b_code_of_cell(code, body, &call->masking, err);
}

int e2b_execute(struct request *request, void *api, struct error *err)
{
    return begin(request, api, &e2b_cell_reply, translate_cell, (struct buf){0});
}

static int translate_process(struct sdk_call *call, struct buf *code, struct error *err)
{
    size_t len = 0;
    const char *body = request_body(call->request, &len);

    return e2b_code_of_process(code, body, len, call->headers.data, &call->masking, err);
}

int e2b_start_process(struct request *request, void *api, struct error *err)
{
    const char *timeout = request_header(request, "Connect-Timeout-Ms");
    struct buf headers = {0};

    if (timeout)
        buf_puts(&headers, timeout);
    return begin(request, api, &e2b_process_reply, translate_process, headers);
}

static int translate_call(struct sdk_call *call, struct buf *code, struct error *err)
{
    struct json body;

    if (request_json(call->request, &body, err) < 0)
        return -1;
    return e2b_code_of_call(code, call->request->route->detail, body, err);
}

int e2b_call(struct request *request, void *api, struct error *err)
{
    return begin(request, api, &e2b_json_reply, translate_call, (struct buf){0});
}

static struct buf describe_file(const struct request *request, bool has_body)
{
    struct buf out = {0};

    json_open(&out, NULL, '{');
    json_put_str(&out, "path", query_get(&request->query, "path"));
    if (has_body) {
        json_put_str(&out, "type", request_header(request, "Content-Type"));
        json_put_str(&out, "encoding", request_header(request, "Content-Encoding"));
    }
    json_close(&out, '}');
    return out;
}

static int translate_read(struct sdk_call *call, struct buf *code, struct error *err)
{
    return e2b_code_of_call(code, "read", json_of(&call->headers), err);
}

int e2b_read_file(struct request *request, void *api, struct error *err)
{
    return begin(request, api, &e2b_file_reply, translate_read, describe_file(request, false));
}

static int translate_write(struct sdk_call *call, struct buf *code, struct error *err)
{
    size_t len = 0;
    const char *body = request_body(call->request, &len);

    return e2b_code_of_upload(code, json_of(&call->headers), body, len, err);
}

int e2b_write_files(struct request *request, void *api, struct error *err)
{
    return begin(request, api, &e2b_json_reply, translate_write, describe_file(request, true));
}

static void on_health_checked(void *request, const struct error *err)
{
    if (err)
        e2b_fail(request, err);
    else
        e2b_reply_empty(request);
}

int e2b_health(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;

    store_lookup(api->store, request->caller.project, check_running, on_health_checked, request);
    return 0;
}
