#include "api/e2b/replies.h"

#include "base/base64.h"
#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/http/problem.h"

#include <string.h>

#define CELL_PATIENCE_MS 240000
#define CALL_PATIENCE_MS 45000
#define END_OF_STREAM 2 /* A flag of Connect's envelope. */
#define ABOUT_RUNTIMES                                                                          \
    "With E2B's SDK, a runtime is chosen as the template. For NumPy, Pillow, pandas and "       \
    "matplotlib, and so for smolagents, run `reprise runtime build data` on the server: every " \
    "new sandbox without a template then has them."

int e2b_status(const struct error *err, bool in_sandbox)
{
    if (strcmp(err->code, "not_served") == 0)
        return 501;
    /* To the SDKs, a 404 from inside a sandbox is about a file. */
    if (in_sandbox && (err->kind == ERR_NOT_FOUND || strcmp(err->code, "run_ended") == 0))
        return 502;
    return problem_status(err);
}

void e2b_put_error(struct buf *out, int status, const char *message)
{
    json_open(out, NULL, '{');
    json_put_int(out, "code", status);
    json_put_str(out, "message", message);
    json_close(out, '}');
}

/* Absent unless it is an object. Borrows `text`. */
static struct json read_display(struct json display, struct buf *text)
{
    struct json value = {0};

    json_decode(display, text);
    if (json_parse(buf_str(text), text->len, &value, IGNORE_ERROR) < 0)
        return (struct json){0};
    return json_type(value) == JSON_OBJECT ? value : (struct json){0};
}

/* A cell's reply is lines of JSON. */

static struct buf open_line(const char *type)
{
    struct buf line = {0};

    json_open(&line, NULL, '{');
    json_put_str(&line, "type", type);
    return line;
}

/* The SDK also ends a line at U+0085, U+2028 and U+2029, which JSON allows in a string. */
static void add_line(struct buf *out, struct buf *line)
{
    static const char *const breaks[][2] = {
        {"\xC2\x85", "\\u0085"},
        {"\xE2\x80\xA8", "\\u2028"},
        {"\xE2\x80\xA9", "\\u2029"},
        {"\n", " "},
        {"\r", " "},
    };

    json_close(line, '}');
    for (const char *at = line->data; *at;) {
        size_t plain = strcspn(at, "\xC2\xE2\n\r"), i = 0;
        buf_add(out, at, plain);
        at += plain;
        while (i < countof(breaks) && strncmp(at, breaks[i][0], strlen(breaks[i][0])) != 0)
            i++;
        if (i < countof(breaks)) {
            buf_puts(out, breaks[i][1]);
            at += strlen(breaks[i][0]);
        } else if (*at) {
            buf_putc(out, *at++);
        }
    }
    buf_putc(out, '\n');
    buf_free(line);
}

static void cell_begin(struct buf *out, int number)
{
    struct buf line = open_line("number_of_executions");

    json_put_int(&line, "execution_count", number);
    add_line(out, &line);
}

static void cell_output(struct buf *out, const char *stream, const struct buf *text)
{
    struct buf line = open_line(stream);

    json_put_buf(&line, "text", text);
    json_put_int(&line, "timestamp", clock_unix_ms() * 1000000);
    add_line(out, &line);
}

static void add_cell_error(struct buf *out, const char *name, const char *value,
                           const char *traceback)
{
    struct buf line = open_line("error");

    json_put_str(&line, "name", name);
    json_put_str(&line, "value", value);
    json_put_str(&line, "traceback", traceback);
    add_line(out, &line);
}

static void cell_fail(struct buf *out, const struct error *err)
{
    add_cell_error(out, err->code, err->message, "");
}

/* `whole` is the exception's text, of which the step's own error may have only a part. */
static void add_step_error(struct buf *out, struct json error, const char *whole)
{
    struct json type = json_get(error, "type"), code = json_get(error, "code");
    scoped_free char *name = json_strdup(json_present(type) ? type : code);
    scoped_buf struct buf message = {0}, traceback = {0};
    size_t len = name ? strlen(name) : 0;

    json_decode(json_get(error, "message"), &message);
    json_decode(json_get(error, "traceback"), &traceback);
    if (json_is(code, "missing_dependency")) /* It says where to get the package. */
        buf_printf(&traceback, "%s\n%s", buf_str(&message), ABOUT_RUNTIMES);
    const char *text = buf_str(&message);
    if (len && strncmp(text, name, len) == 0 && strncmp(text + len, ": ", 2) == 0)
        text += len + 2;
    add_cell_error(out, name ?: "", whole && json_present(type) ? whole : text,
                   buf_str(&traceback));
}

static void add_notice(struct buf *out, const struct e2b_reply_form *form, const char *notice)
{
    scoped_buf struct buf text = {0};

    if (!*notice)
        return;
    buf_printf(&text, "%s\n", notice);
    form->output(out, "stderr", &text);
}

static void cell_render(struct buf *out, struct json outcome, const char *notice)
{
    struct json displays = json_get(outcome, "displays"), error = json_get(outcome, "error");
    scoped_free char *raised = NULL;

    json_each (display, displays) {
        scoped_buf struct buf text = {0};
        struct json item = read_display(display, &text), result = json_get(item, "result");
        if (json_type(result) == JSON_OBJECT) {
            struct buf line = open_line("result");
            json_put_members(&line, result, FIELDS("type"));
            add_line(out, &line);
        }
        if (!raised)
            raised = json_strdup(json_get(item, "raised"));
    }
    if (json_true(json_get(outcome, "final"))) {
        struct buf line = open_line("result");
        json_put(&line, "text", json_get(outcome, "result_text"));
        json_put(&line, "json", json_get(outcome, "result"));
        json_put_bool(&line, "is_main_result", true);
        add_line(out, &line);
    }
    add_notice(out, &e2b_cell_reply, notice);
    if (json_present(error))
        add_step_error(out, error, raised);
    struct buf end = open_line("end_of_execution");
    add_line(out, &end);
    buf_puts(out, "200");
}

const struct e2b_reply_form e2b_cell_reply = {
    "application/x-ndjson", CELL_PATIENCE_MS, cell_render, cell_begin, cell_output, cell_fail,
};

/* Every other call's first display is its answer, or its failure. */

/* Returns the status. With 200, `*reply` borrows `text`; with any other, `text` is the message. */
static int read_answer(struct json outcome, struct json *reply, struct buf *text)
{
    struct json answer = read_display(json_at(json_get(outcome, "displays"), 0), text);
    struct json error = json_get(outcome, "error");
    int64_t status = json_int(json_get(answer, "status"), 0);

    *reply = json_get(answer, "reply");
    if (reply->text && !json_present(error))
        return 200;
    scoped_free char *message =
        json_strdup(json_get(json_present(error) ? error : answer, "message"));
    buf_truncate(text, 0);
    buf_puts(text, message ?: "the sandbox gave no answer");
    if (json_is(json_get(error, "code"), "step_wall_limit"))
        return 504;
    return status >= 400 && status < 600 ? (int)status : 422;
}

static void add_envelope(struct buf *out, char flags, struct buf *message)
{
    buf_putc(out, flags);
    for (int shift = 24; shift >= 0; shift -= 8)
        buf_putc(out, (char)(message->len >> shift));
    buf_add(out, message->data, message->len);
    buf_free(message);
}

static void add_process_event(struct buf *out, const char *kind, struct json value)
{
    struct buf message = {0};

    json_open(&message, NULL, '{');
    json_open(&message, "event", '{');
    json_put(&message, kind, value);
    json_close(&message, '}');
    json_close(&message, '}');
    add_envelope(out, 0, &message);
}

static void end_process(struct buf *out, int status, const char *why)
{
    struct buf message = {0};

    json_open(&message, NULL, '{');
    if (status != 200) {
        json_open(&message, "error", '{');
        json_put_str(&message, "code",
                     status == 504   ? "deadline_exceeded"
                     : status == 400 ? "invalid_argument"
                     : status == 502 ? "unavailable"
                                     : "failed_precondition");
        json_put_str(&message, "message", why);
        json_close(&message, '}');
    }
    json_close(&message, '}');
    add_envelope(out, END_OF_STREAM, &message);
}

/* A command goes by the number of the step that began it. */
static void process_begin(struct buf *out, int number)
{
    scoped_buf struct buf start = {0};

    buf_printf(&start, "{\"pid\":%d}", number);
    add_process_event(out, "start", json_of(&start));
}

static void process_output(struct buf *out, const char *stream, const struct buf *text)
{
    scoped_buf struct buf data = {0};

    buf_printf(&data, "{\"%s\":\"", stream);
    base64_encode(&data, buf_str(text), text->len);
    buf_puts(&data, "\"}");
    add_process_event(out, "data", json_of(&data));
}

static void process_fail(struct buf *out, const struct error *err)
{
    end_process(out, e2b_status(err, true), err->message);
}

static void process_render(struct buf *out, struct json outcome, const char *notice)
{
    scoped_buf struct buf text = {0};
    struct json end;
    int status = read_answer(outcome, &end, &text);

    add_notice(out, &e2b_process_reply, notice);
    if (status == 200 && json_true(json_get(outcome, "yielded"))) {
        buf_printf(out, "%d", E2B_GOES_ON);
        return;
    }
    if (status == 200)
        add_process_event(out, "end", end);
    end_process(out, status, buf_str(&text));
    buf_puts(out, "200");
}

const struct e2b_reply_form e2b_process_reply = {
    "application/connect+json",
    CALL_PATIENCE_MS,
    process_render,
    process_begin,
    process_output,
    process_fail,
};

static void render_whole(struct buf *out, struct json outcome, bool is_file)
{
    scoped_buf struct buf text = {0}, encoded = {0};
    struct json reply;
    int status = read_answer(outcome, &reply, &text);

    if (status != 200) {
        e2b_put_error(out, status, buf_str(&text));
    } else if (!is_file) {
        json_put(out, NULL, reply);
    } else {
        json_decode(reply, &encoded);
        if (encoded.len && !base64_decode(out, encoded.data, encoded.len)) {
            status = 422;
            e2b_put_error(out, status, "the sandbox gave no file");
        }
    }
    buf_printf(out, "%d", status);
}

int e2b_take_status(struct buf *rendered)
{
    int status = (int)strtol(rendered->data + rendered->len - 3, NULL, 10);

    buf_truncate(rendered, rendered->len - 3);
    return status;
}

static void json_render(struct buf *out, struct json outcome, const char *notice)
{
    render_whole(out, outcome, false);
}

static void file_render(struct buf *out, struct json outcome, const char *notice)
{
    render_whole(out, outcome, true);
}

const struct e2b_reply_form e2b_json_reply = {"application/json", CALL_PATIENCE_MS, json_render};
const struct e2b_reply_form e2b_file_reply = {"application/octet-stream", CALL_PATIENCE_MS,
                                              file_render};
