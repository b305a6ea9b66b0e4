/* Callback URLs: what an outside service posts, with no key, becomes a signal. */
#include "api/handlers.h"

#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/policy/callback_token.h"
#include "server/runner/runner.h"
#include "storage/index/callbacks.h"
#include "storage/store.h"

#include <event2/http.h>
#include <string.h>
#include <strings.h>

#define FORM_TYPE "application/x-www-form-urlencoded"

struct callback {
    struct api *api;
    struct request *request;
    char digest[DIGEST_SIZE];
    struct buf body;
    bool is_form;
    char *delivery; /* The sender's own id for it, or NULL. */

    /* The job's results. */
    struct callback_target target;
    struct buf signal, key;
};

static void add_decoded(struct buf *out, const char *encoded)
{
    size_t len = 0;
    scoped_free char *text = evhttp_uridecode(encoded, 1, &len);

    buf_add(out, text, len);
}

/* Returns false for what an object cannot hold whole. */
static bool put_form(struct buf *out, const struct buf *body)
{
    scoped_free char *copy = xstrdup(body->data);
    scoped_map struct map seen = {0};
    char *rest = NULL;

    if (strlen(copy) != body->len)
        return false;
    json_open(out, NULL, '{');
    for (char *field = strtok_r(copy, "&", &rest); field; field = strtok_r(NULL, "&", &rest)) {
        scoped_buf struct buf name = {0}, value = {0}, quoted = {0};
        add_decoded(&name, strsep(&field, "="));
        json_put_buf(&quoted, NULL, &name);
        if (!field || map_count_up(&seen, quoted.data) > 1)
            return false;
        add_decoded(&value, field);
        json_put_key(out, json_of(&quoted));
        json_put_buf(out, NULL, &value);
    }
    json_close(out, '}');
    return true;
}

static void put_query(struct buf *out, const struct query *query)
{
    json_open(out, NULL, '{');
    for (size_t i = 0; i < query->count; i++)
        json_put_str(out, query->items[i].name, query->items[i].value);
    json_close(out, '}');
}

/* Nothing is refused for its form, since its sender would not mend it. Senders mislabel JSON. */
static void put_value(struct buf *out, const struct callback *callback)
{
    const struct buf *body = &callback->body;
    struct json value;

    if (!body->len && callback->request->query.count) {
        put_query(out, &callback->request->query);
    } else if (!body->len) {
        json_put_null(out, NULL);
    } else if (json_parse(body->data, body->len, &value, IGNORE_ERROR) == 0) {
        json_put(out, NULL, value);
    } else if (!callback->is_form || !put_form(out, body)) {
        buf_truncate(out, 0);
        json_put_buf(out, NULL, body);
    }
}

static int read_callback(struct db *db, void *arg, struct error *err)
{
    struct callback *callback = arg;
    scoped_buf struct buf value = {0}, canonical = {0};
    char digest[DIGEST_SIZE];

    if (callbacks_find(db, callback->digest, &callback->target, err) < 0)
        return -1;
    put_value(&value, callback);
    json_open(&callback->signal, NULL, '{');
    json_put(&callback->signal, "name", json_of(&callback->target.name));
    json_put(&callback->signal, "value", json_of(&value));
    json_close(&callback->signal, '}');
    if (callback->target.keep_equal && !callback->delivery)
        return 0;
    /* Services send again until they are answered, and most have no header that says so. */
    const struct buf *said =
        json_canonical(&canonical, json_of(&value), IGNORE_ERROR) == 0 ? &canonical : &value;
    sha256_hex(said->data, said->len, digest);
    buf_printf(&callback->key, "%s %s", callback->digest, callback->delivery ?: digest);
    return 0;
}

/* The sender learns nothing of the run. */
static void answer(void *arg, const char *run, const struct error *err)
{
    struct request *request = arg;
    struct buf body = {0};

    if (err) {
        request_fail(request, err);
        return;
    }
    buf_puts(&body, "{\"status\":\"ok\"}");
    request_reply_json(request, 200, &body);
}

static void on_read(void *arg, const struct error *err)
{
    scoped_free struct callback *callback = arg;
    const struct run_request signal = {callback->target.run, json_of(&callback->signal),
                                       .idempotency_key = callback->key.data,
                                       .project = callback->target.project};

    memcpy(callback->request->run, callback->target.run, ID_SIZE);
    if (err)
        answer(callback->request, NULL, err);
    else
        runner_signal(callback->api->runner, &signal, answer, callback->request);
    buf_free(&callback->body);
    buf_free(&callback->target.name);
    buf_free(&callback->signal);
    buf_free(&callback->key);
    free(callback->delivery);
}

int callbacks_locate(struct db *db, const struct query *segments, char project[NAME_SIZE],
                     struct error *err)
{
    const char *token = query_get(segments, "token");
    struct callback_target target = {0};
    char digest[DIGEST_SIZE];

    sha256_hex(token, strlen(token), digest);
    int status = callbacks_find(db, digest, &target, err);
    memcpy(project, target.project, NAME_SIZE);
    buf_free(&target.name);
    return status;
}

int callbacks_receive(struct request *request, void *context, struct error *err)
{
    struct buf body = request_take_body(request);

    /* The connection knows a callback only by the usual form of its first line. */
    if (body.len > MAX_CALLBACK_BODY) {
        buf_free(&body);
        return error_set(err, ERR_TOO_LARGE, "too_large",
                         "the request's body is larger than %zu MiB", MAX_CALLBACK_BODY / MIB);
    }
    struct callback *callback = xnew(struct callback, context, request, .body = body);
    const char *token = query_get(&request->segments, "token");
    const char *type = request_header(request, "Content-Type") ?: "";
    const char *delivery =
        request_header(request, "Idempotency-Key") ?: request_header(request, "Webhook-Id");

    sha256_hex(token, strlen(token), callback->digest);
    callback->is_form = strncasecmp(type, FORM_TYPE, strlen(FORM_TYPE)) == 0;
    callback->delivery = delivery && *delivery ? xstrdup(delivery) : NULL;
    store_read(callback->api->store, NULL, read_callback, on_read, callback);
    return 0;
}
