/* An MCP server that is a child process, with one message a line each way. */
#include "server/tools/mcp/link.h"

#include "base/io/timer.h"
#include "base/io/write_gate.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/tools/mcp/child.h"
#include "server/tools/mcp/command_secrets.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/wait.h>
#include <unistd.h>

#define READ_SIZE (64 * KIB)
#define LOG_KEPT (16 * KIB)
#define LOG_SHOWN 400
#define MAX_UNREAD (64 * MIB)
#define REAP_MS 1000

struct exchange {
    LIST_ENTRY(exchange) entry;
    int64_t id;
    struct event *at_once; /* Reports `error`, or that a notification is on its way. */
    struct error error;
    struct {
        struct link *link;
        int64_t id;
        struct buf body;
    } unsent; /* A write that waits for the gate, if it has a body. */
    mcp_replied *done;
    void *arg;
};

LIST_HEAD(exchanges, exchange);

struct link {
    struct mcp_link_parts parts;
    char **argv, **environment; /* NULL-terminated. */
    char *directory;
    struct secrets secrets;
    struct child child;
    struct bufferevent *input; /* NULL unless the child is running. */
    struct gate_pass pass;     /* While `input` holds a write. */
    struct event *output, *errors;
    struct buf line, log;
    struct exchanges exchanges;
    pid_t *ending;
    size_t ending_count;
    struct event *reaper;
};

static void reap(evutil_socket_t fd, short what, void *arg)
{
    struct link *link = arg;

    for (size_t i = link->ending_count; i-- > 0;)
        if (!link->ending[i] || waitpid(link->ending[i], NULL, WNOHANG) != 0)
            link->ending[i] = link->ending[--link->ending_count];
    if (link->ending_count)
        timer_start(link->reaper, REAP_MS);
}

static void let_go(struct link *link)
{
    const struct child *child = &link->child;
    const int fds[] = {child->input, child->output, child->errors, child->lifeline};

    write_gate_leave(&link->pass);
    if (link->input) {
        bufferevent_free(link->input);
        event_free(link->output);
        event_free(link->errors);
        link->input = NULL;
    }
    for (size_t i = 0; i < countof(fds); i++)
        close_indirect(&fds[i]);
    link->ending = xrealloc(link->ending, (link->ending_count + 2) * sizeof(pid_t));
    link->ending[link->ending_count++] = child->pid;
    link->ending[link->ending_count++] = child->guard;
    reap(-1, 0, link);
    buf_free(&link->line);
    buf_free(&link->log);
}

static void cancel_exchange(void *state)
{
    struct exchange *exchange = state;

    LIST_REMOVE(exchange, entry);
    event_free(exchange->at_once);
    buf_free(&exchange->unsent.body);
    free(exchange);
}

static void finish(struct exchange *exchange, const struct mcp_reply *reply)
{
    mcp_replied *done = exchange->done;
    void *arg = exchange->arg;

    cancel_exchange(exchange);
    done(arg, reply);
}

static void on_errors(evutil_socket_t fd, short what, void *arg)
{
    struct link *link = arg;
    char bytes[READ_SIZE];
    ssize_t len = read(fd, bytes, sizeof(bytes));

    if (len == 0)
        event_del(link->errors);
    if (len > 0)
        buf_add(&link->log, bytes, (size_t)len);
    if (link->log.len > LOG_KEPT)
        buf_drop(&link->log, link->log.len - LOG_KEPT);
}

/* Ends the child, and fails what it had been sent. */
static void lose(struct link *link, const char *code, const char *why)
{
    struct mcp_reply reply = {.in_doubt = true};
    struct exchanges open = LIST_HEAD_INITIALIZER(open);

    on_errors(link->child.errors, 0, link);
    secrets_scrub(&link->secrets, SECRET_SHORTEST, &link->log);
    if (link->log.len > LOG_SHOWN)
        buf_drop(&link->log, link->log.len - LOG_SHOWN);
    scoped_free char *words = secrets_excerpt(&link->secrets, &link->log);
    error_set(&reply.error, ERR_UNAVAILABLE, code, "%s%s%s", why, *words ? "; its log ends: " : "",
              words);
    /* Set apart, because a callback may start the next child and send to it. */
    for (struct exchange *exchange = LIST_FIRST(&link->exchanges), *next; exchange;
         exchange = next) {
        next = LIST_NEXT(exchange, entry);
        if (exchange->id || exchange->unsent.body.len) {
            LIST_REMOVE(exchange, entry);
            LIST_INSERT_HEAD(&open, exchange, entry);
        }
    }
    let_go(link);
    link->parts.lost(link->parts.arg);
    while (!LIST_EMPTY(&open))
        finish(LIST_FIRST(&open), &reply); /* NOLINT(clang-analyzer-unix.Malloc): it unlinks. */
}

static bool write_line(struct link *link, struct json message)
{
    if (evbuffer_get_length(bufferevent_get_output(link->input)) > MAX_UNREAD)
        return false;
    bufferevent_write(link->input, message.text, message.len);
    bufferevent_write(link->input, "\n", 1);
    return true;
}

/* Servers print banners and stray lines, so what is not a message is passed over. */
static void take_line(struct link *link)
{
    scoped_buf struct buf line = link->line;
    scoped_buf struct buf answer = {0};
    struct exchange *exchange;
    struct json message;

    link->line = (struct buf){0};
    if (json_parse(buf_str(&line), line.len, &message, IGNORE_ERROR) < 0)
        return;
    if (mcp_answer_request(message, &answer))
        write_line(link, json_of(&answer));
    int64_t id = mcp_is_response(message) ? json_int(json_get(message, "id"), 0) : 0;
    LIST_FOREACH (exchange, &link->exchanges, entry)
        if (id && exchange->id == id)
            break;
    if (exchange)
        finish(exchange, &(struct mcp_reply){.message = message});
}

static void on_output(evutil_socket_t fd, short what, void *arg)
{
    struct link *link = arg;
    char bytes[READ_SIZE];
    ssize_t len = read(fd, bytes, sizeof(bytes));
    pid_t writer = link->child.pid;

    if (len == 0)
        lose(link, "tool_error", "its process ended");
    for (ssize_t at = 0; at < len && link->input && link->child.pid == writer;) {
        const char *end = memchr(bytes + at, '\n', (size_t)(len - at));
        ssize_t size = end ? end - (bytes + at) : len - at;
        buf_add(&link->line, bytes + at, (size_t)size);
        at += size + 1;
        if (link->line.len > MCP_MAX_MESSAGE)
            lose(link, "tool_result_too_large", "it sent a message of more than 16 MiB");
        else if (end)
            take_line(link);
    }
}

static void on_written(struct bufferevent *input, void *arg)
{
    write_gate_leave(&((struct link *)arg)->pass);
}

static int ensure_running(struct link *link, struct error *err)
{
    struct event_base *base = link->parts.base;

    if (link->input)
        return 0;
    if (child_start(link->argv, link->environment, link->directory, &link->child, err) < 0) {
        let_go(link);
        return error_set(err, ERR_UNAVAILABLE, "tool_unreachable", "%s", err->message);
    }
    link->input = bufferevent_socket_new(base, link->child.input, 0);
    bufferevent_setcb(link->input, NULL, on_written, NULL, link);
    link->output = event_new(base, link->child.output, EV_READ | EV_PERSIST, on_output, link);
    link->errors = event_new(base, link->child.errors, EV_READ | EV_PERSIST, on_errors, link);
    event_add(link->output, NULL);
    event_add(link->errors, NULL);
    return 0;
}

static void try_to_send(struct link *link, struct exchange *exchange,
                        const struct mcp_message *message)
{
    if (ensure_running(link, &exchange->error) == 0) {
        if (message->effect_id && !write_gate_enter(&link->pass, link->child.input, true)) {
            exchange->unsent.link = link;
            exchange->unsent.id = message->id;
            buf_add(&exchange->unsent.body, message->body.text, message->body.len);
            timer_start(exchange->at_once, GATE_RETRY_MS);
            return;
        }
        if (write_line(link, message->body))
            exchange->id = message->id;
        else
            error_set(&exchange->error, ERR_UNAVAILABLE, "tool_unreachable",
                      "it is not reading its input");
    }
    if (!exchange->id)
        event_active(exchange->at_once, EV_TIMEOUT, 0);
}

static void on_at_once(evutil_socket_t fd, short what, void *arg)
{
    struct exchange *exchange = arg;
    scoped_buf struct buf body = exchange->unsent.body;

    exchange->unsent.body = (struct buf){0};
    if (body.len)
        try_to_send(exchange->unsent.link, exchange,
                    &(struct mcp_message){json_of(&body), exchange->unsent.id, .effect_id = ""});
    else
        finish(exchange, &(struct mcp_reply){.error = exchange->error});
}

static void *send_message(void *state, const struct mcp_message *message, mcp_replied *done,
                          void *arg)
{
    struct link *link = state;

    if (!done) {
        if (link->input)
            write_line(link, message->body);
        return NULL;
    }
    struct exchange *exchange = xnew(struct exchange, .done = done, .arg = arg);
    exchange->at_once = evtimer_new(link->parts.base, on_at_once, exchange);
    LIST_INSERT_HEAD(&link->exchanges, exchange, entry);
    try_to_send(link, exchange, message);
    return exchange;
}

static void reset_link(void *state)
{
    struct link *link = state;

    if (link->input)
        lose(link, "tool_timeout", "it stopped answering, and was ended");
}

static void free_words(char **words)
{
    for (char **word = words; word && *word; word++)
        free(*word);
    free(words);
}

static void close_link(void *state)
{
    struct link *link = state;

    if (link->input)
        let_go(link);
    event_free(link->reaper);
    free_words(link->argv);
    free_words(link->environment);
    free(link->directory);
    secrets_free(&link->secrets);
    free(link->ending);
    free(link);
}

static int read_secret_argument(struct link *link, struct json source, const char *path,
                                char **word, struct error *err)
{
    scoped_buf struct buf wrapper = {0};

    json_open(&wrapper, NULL, '{');
    json_put(&wrapper, "args", source);
    json_close(&wrapper, '}');
    if (field_secret(json_of(&wrapper), path, "args", word, err) < 0)
        return -1;
    if (!*word)
        return error_field(err, "invalid_field", path, "args", "expected a string, not null");
    secrets_add(&link->secrets, *word);
    return 0;
}

static int read_command(struct link *link, struct json config, const char *path, struct error *err)
{
    struct json args = {0};
    size_t count = 1;

    if (field_get(config, path, "args", JSON_ARRAY, &args, err) < 0)
        return -1;
    link->argv = xalloc((json_count(args) + 2) * sizeof(char *));
    if (field_require(config, path, "command", err) < 0 ||
        field_str(config, path, "command", &link->argv[0], err) < 0 ||
        field_str(config, path, "cwd", &link->directory, err) < 0)
        return -1;
    json_each (arg, args) {
        char **word = &link->argv[count++];
        *word = json_strdup(arg);
        if (!*word && read_secret_argument(link, arg, path, word, err) < 0)
            return -1;
    }
    command_secrets_in_arguments(&link->secrets, link->argv);
    return 0;
}

static int read_environment(struct link *link, struct json config, const char *path,
                            struct error *err)
{
    static const char *const inherited[] = {"PATH", "HOME", "LANG", "TMPDIR"};
    scoped_free char *inner = xprintf("%s.env", path);
    struct json given = {0};
    size_t count = 0;

    if (field_get(config, path, "env", JSON_OBJECT, &given, err) < 0)
        return -1;
    link->environment = xalloc((json_count(given) + countof(inherited) + 1) * sizeof(char *));
    for (size_t i = 0; i < countof(inherited); i++) {
        const char *value = getenv(inherited[i]);
        if (value && !json_get(given, inherited[i]).text)
            link->environment[count++] = xprintf("%s=%s", inherited[i], value);
    }
    json_each_member (key, source, given) {
        scoped_free char *name = json_strdup(key);
        scoped_free char *value = NULL;
        if (!*name || strchr(name, '='))
            return error_field(err, "invalid_field", inner, name, "is not a variable's name");
        if (field_require(given, inner, name, err) < 0 ||
            field_secret(given, inner, name, &value, err) < 0)
            return -1;
        link->environment[count++] = xprintf("%s=%s", name, value);
        if (json_type(source) == JSON_OBJECT || secrets_named_like_one(name))
            secrets_add(&link->secrets, value);
        command_secrets_in_word(&link->secrets, value);
    }
    return 0;
}

static void *open_link(const struct mcp_link_parts *parts, struct json config, const char *path,
                       struct error *err)
{
    struct link *link = xnew(struct link, .parts = *parts);

    link->reaper = evtimer_new(parts->base, reap, link);
    if (fields_check(config, path, FIELDS(MCP_COMMON_FIELDS, "command", "args", "env", "cwd"),
                     err) < 0 ||
        read_command(link, config, path, err) < 0 ||
        read_environment(link, config, path, err) < 0) {
        close_link(link);
        return NULL;
    }
    return link;
}

static struct secrets *link_secrets(void *state)
{
    struct link *link = state;

    return &link->secrets;
}

const struct mcp_transport mcp_stdio_transport = {
    .open = open_link,
    .close = close_link,
    .send = send_message,
    .cancel = cancel_exchange,
    .reset = reset_link,
    .secrets = link_secrets,
};
