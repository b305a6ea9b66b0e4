#include "server/tool_inspector.h"

#include "base/io/timer.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/sandbox/sandbox.h"

#include <event2/event.h>

#define WALL_MS 30000
#define CODE "from _reprise.tools.tool_source import describe\nfinal_answer(describe(name, source))"

struct inspection {
    const char *name;
    struct json source;
    struct sandbox *sandbox; /* NULL once it is over. */
    struct buf *found;
    struct error *err;
};

/* `failure` is NULL if the tool was found. */
static void end(struct inspection *inspection, const char *failure)
{
    if (!inspection->sandbox)
        return;
    if (failure)
        error_set(inspection->err, ERR_INVALID, "invalid_field", "%s", failure);
    sandbox_release(inspection->sandbox);
    inspection->sandbox = NULL;
}

static void on_ready(void *arg, struct json info)
{
    struct inspection *inspection = arg;
    scoped_buf struct buf start = {0};
    scoped_buf struct buf exec = {0};

    json_open(&start, NULL, '{');
    json_put_members(&start, JSON_LITERAL("{\"type\":\"start\",\"seed\":\"00\",\"output_kb\":4}"),
                     NULL);
    json_open(&start, "variables", '{');
    json_put_str(&start, "name", inspection->name);
    json_put(&start, "source", inspection->source);
    json_close(&start, '}');
    json_close(&start, '}');
    json_open(&exec, NULL, '{');
    json_put_members(&exec, JSON_LITERAL("{\"type\":\"exec\",\"step\":1,\"edition\":2}"), NULL);
    json_put_str(&exec, "code", CODE);
    json_close(&exec, '}');
    sandbox_send(inspection->sandbox, json_of(&start), NULL, 0);
    sandbox_send(inspection->sandbox, json_of(&exec), NULL, 0);
}

static void refuse_call(struct inspection *inspection, struct json call)
{
    scoped_buf struct buf result = {0};

    json_open(&result, NULL, '{');
    json_put_str(&result, "type", "result");
    json_put_int(&result, "id", json_int(json_get(call, "id"), 0));
    json_put(&result, "error",
             JSON_LITERAL("{\"code\":\"host_not_allowed\",\"message\":\"No run has begun\"}"));
    json_close(&result, '}');
    sandbox_send(inspection->sandbox, json_of(&result), NULL, 0);
}

static void on_frame(void *arg, struct json header, const char *body, size_t len)
{
    struct inspection *inspection = arg;
    struct json type = json_get(header, "type"), result = json_get(header, "result");
    scoped_free char *failure = json_strdup(json_get(json_get(header, "error"), "message"));

    if (json_is(type, "call")) {
        refuse_call(inspection, header);
    } else if (json_is(type, "done") && json_type(result) == JSON_OBJECT) {
        json_minify(inspection->found, result);
        end(inspection, NULL);
    } else if (json_is(type, "done")) {
        end(inspection, failure ? failure : "the source exits when it is loaded");
    }
}

static void on_closed(void *arg, const struct error *why)
{
    end(arg, why->message);
}

static void on_timeout(evutil_socket_t fd, short what, void *arg)
{
    end(arg, "the source took more than 30 seconds to load");
}

int tool_inspect(void *parts, const char *name, struct json source, struct buf *found,
                 struct error *err)
{
    static const struct sandbox_handlers handlers = {on_ready, on_frame, on_closed};
    const struct services *services = parts;
    struct inspection inspection = {.name = name, .source = source, .found = found, .err = err};
    struct event *timeout = evtimer_new(services->base, on_timeout, &inspection);

    timer_start(timeout, WALL_MS);
    inspection.sandbox =
        sandbox_acquire(services->sandboxes, &services->usual, &handlers, &inspection);
    while (inspection.sandbox)
        event_base_loop(services->base, EVLOOP_ONCE);
    event_free(timeout);
    return found->len ? 0 : -1;
}
