#include "server/sandbox/docker/api.h"

#include "base/io/http_client.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "server/sandbox/docker/tar.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#define ORIGIN "http://localhost"
/* Docker 20.10's, which is the first to have all that a container is given. */
#define API_MINOR 41
#define CALL_TIMEOUT_MS 60000
#define BUILD_SILENCE_SECONDS 600
#define MAX_REPLY (64 * MIB)

static char *url_of(const struct docker_engine *engine, const char *path)
{
    return engine->minor ? xprintf(ORIGIN "/v1.%d%s", engine->minor, path)
                         : xprintf(ORIGIN "%s", path);
}

static bool on_data(void *arg, struct http_transfer *transfer, const char *bytes, size_t len)
{
    struct docker_stream *reply = arg;

    if (reply->on_line && http_status(transfer) == 200)
        tree_read_lines(&reply->text, bytes, len, reply->on_line, reply->arg);
    else
        buf_add(&reply->text, bytes, len);
    return reply->text.len <= MAX_REPLY;
}

/* A `status` of 0 or less means that no reply came, for the reason that `err` holds. */
static int check_reply(const struct docker_stream *reply, int status, struct error *err)
{
    if (status <= 0 && err->kind == ERR_EXHAUSTED)
        return -1;
    if (status <= 0)
        return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                         "cannot reach Docker at %s: %s. %s", reply->engine->socket, err->message,
                         access(reply->engine->socket, W_OK) < 0 && errno == EACCES
                             ? "Add this user to the group that owns the socket"
                             : "Start Docker, or name its socket in sandbox.socket");
    if (status < 300)
        return 0;
    scoped_tree cJSON *problem = cJSON_Parse(buf_str(&reply->text));
    error_set(err, status == 404 ? ERR_NOT_FOUND : ERR_UNAVAILABLE, "sandbox_unavailable",
              "Docker answered %d: %s", status, TREE_TEXT(problem, "message"));
    if (status == 409)
        err->kind = ERR_CONFLICT;
    return -1;
}

static int perform(struct http_outgoing request, const char *path, struct docker_stream *reply,
                   cJSON **tree, struct error *err)
{
    scoped_free char *url = url_of(reply->engine, path);

    request.url = url;
    request.unix_socket = reply->engine->socket;
    int status = http_perform(&request, &(struct http_handlers){on_data}, reply, err);
    status = check_reply(reply, status, err);
    if (status == 0 && tree && !(*tree = cJSON_Parse(buf_str(&reply->text))))
        status = error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                           "%s does not answer as Docker does", reply->engine->socket);
    buf_free(&reply->text);
    return status;
}

int docker_call(const struct docker_engine *engine, const char *method, const char *path,
                cJSON *body, cJSON **reply, struct error *err)
{
    scoped_buf struct buf text = {0};

    if (body)
        tree_put(&text, NULL, body);
    struct http_outgoing request = {method, .headers = FIELDS("Content-Type: application/json"),
                                    .body = text.data, .body_len = text.len,
                                    .timeout_ms = CALL_TIMEOUT_MS};
    return perform(request, path, &(struct docker_stream){engine}, reply, err);
}

static int minor_of(const char *version)
{
    return strncmp(version, "1.", 2) == 0 ? (int)MIN(strtol(version + 2, NULL, 10), 9999) : 0;
}

int docker_negotiate(struct docker_engine *engine, struct error *err)
{
    scoped_tree cJSON *version = NULL;

    if (docker_call(engine, "GET", "/version", NULL, &version, err) < 0)
        return -1;
    tree_each (component, TREE_GET(version, "Components"))
        if (strcasestr(TREE_TEXT(component, "Name"), "podman"))
            return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                             "%s is Podman, which cannot run the sandboxes: it takes no seccomp "
                             "profile in a request, gives a tmpfs no owner, and does not report "
                             "a kill for memory. Use Docker, or the backend bubblewrap",
                             engine->socket);
    if (minor_of(TREE_TEXT(version, "ApiVersion")) < API_MINOR)
        return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                         "%s has the API version \"%.20s\", and 1.%d (Docker 20.10) is needed",
                         engine->socket, TREE_TEXT(version, "ApiVersion"), API_MINOR);
    engine->minor = MAX(API_MINOR, minor_of(TREE_TEXT(version, "MinAPIVersion")));
    return 0;
}

int docker_upload(const struct docker_engine *engine, const char *path, struct tar *tar,
                  tree_handler *on_line, void *arg, struct error *err)
{
    struct http_outgoing request = {"POST", .headers = FIELDS("Content-Type: application/x-tar"),
                                    .read_body = tar_read, .body_source = tar,
                                    .silence_seconds = BUILD_SILENCE_SECONDS};

    return perform(request, path, &(struct docker_stream){engine, on_line, .arg = arg}, NULL, err);
}

int docker_attach(const struct docker_engine *engine, const char *container, struct error *err)
{
    scoped_free char *path =
        xprintf("/containers/%s/attach?stream=1&stdin=1&stdout=1&stderr=1", container);
    int fd = -1;
    struct http_outgoing request = {"POST",
                                    .headers = FIELDS("Connection: Upgrade", "Upgrade: tcp"),
                                    .timeout_ms = CALL_TIMEOUT_MS, .upgraded = &fd};

    if (perform(request, path, &(struct docker_stream){engine}, NULL, err) == 0 && fd < 0)
        error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                  "Docker gave no stream to attach to");
    return fd;
}

static void on_done(void *arg, struct http_transfer *transfer, const struct error *failure)
{
    struct docker_stream *stream = arg;
    struct error err = failure ? *failure : (struct error){0};

    stream->transfer = NULL;
    stream->on_end(stream->arg, check_reply(stream, http_status(transfer), &err) < 0 ? &err : NULL);
}

void docker_stream_open(struct docker_stream *stream, struct http_client *client, const char *path)
{
    static const struct http_handlers handlers = {on_data, on_done};
    scoped_free char *url = url_of(stream->engine, path);
    struct http_outgoing request = {"GET", url, .fresh_connection = true,
                                    .unix_socket = stream->engine->socket};

    stream->transfer = http_start(client, &request, &handlers, stream);
}

void docker_stream_close(struct docker_stream *stream)
{
    http_cancel(stream->transfer);
    buf_free(&stream->text);
}

char *docker_query(const char *path, cJSON *value)
{
    scoped_buf struct buf text = {0};

    tree_put(&text, NULL, value);
    scoped_free char *escaped = url_escape(text.data);
    return xprintf("%s%s", path, escaped);
}
