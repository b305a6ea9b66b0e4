#include "server/sandbox/docker/image.h"

#include "base/embedded.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/docker/api.h"
#include "server/sandbox/docker/tar.h"
#include "server/sandbox/runtime.h"

#include <string.h>

#define WORKER_RECIPE "docker/worker.Dockerfile"
#define RUNTIME_RECIPE "docker/runtime.Dockerfile"
#define BUILD_PATIENCE_SECONDS 600
/* The builder colours what a command writes to standard error. */
#define RED "\033[91m"

char *image_name(const struct daemon *daemon, const struct runtime *runtime)
{
    scoped_free char *sources =
        xprintf("%s\n%s%s", daemon->base_image, embedded_text(WORKER_RECIPE),
                runtime ? embedded_text(RUNTIME_RECIPE) : "");
    char digest[DIGEST_SIZE];

    sha256_hex(sources, strlen(sources), digest);
    if (runtime)
        return xprintf("reprise-runtime:%s-%.16s", runtime->digest, digest);
    return xprintf("reprise-worker:%.16s", digest);
}

static int write_context(struct tar *tar, const struct runtime *runtime, struct error *err)
{
    const char *recipe = embedded_text(runtime ? RUNTIME_RECIPE : WORKER_RECIPE);

    if (tar_add_text(tar, "Dockerfile", recipe, err) < 0)
        return -1;
    if (runtime && tar_add_tree(tar, "packages", runtime->directory, err) < 0)
        return -1;
    return tar_end(tar, err);
}

static const char *last_line(struct buf *text)
{
    while (text->len > 0 && text->data[text->len - 1] == '\n')
        buf_truncate(text, text->len - 1);
    const char *newline = strrchr(buf_str(text), '\n');
    return newline ? newline + 1 : buf_str(text);
}

/* A build that fails still has the status 200. The cause is among its lines of progress. */
static int read_progress(char *lines, struct error *err)
{
    scoped_buf struct buf complaints = {0}; /* Of the current step; they come in any pieces. */
    struct json item;

    for (const char *line; (line = strsep(&lines, "\n"));) {
        if (json_parse(line, strlen(line), &item, err) < 0)
            continue;
        scoped_free char *text = json_strdup(json_get(item, "stream"));
        scoped_free char *failure = json_strdup(json_get(item, "error"));
        if (failure)
            return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable", "%.400s",
                             complaints.len ? last_line(&complaints) : failure);
        if (text && strncmp(text, RED, strlen(RED)) == 0)
            buf_add(&complaints, text + strlen(RED), strcspn(text + strlen(RED), "\033"));
        else if (text && strncmp(text, "Step ", strlen("Step ")) == 0)
            buf_free(&complaints);
    }
    return 0;
}

static int build(const struct daemon *daemon, const char *name, const char *base,
                 const struct runtime *runtime, struct error *err)
{
    /* {"BASE":"NAME"} */
    scoped_free char *path =
        xprintf("/build?t=%s&forcerm=1&buildargs=%%7B%%22BASE%%22:%%22%s%%22%%7D", name, base);
    scoped_buf struct buf head = {0};
    scoped_buf struct buf reply = {0};
    struct tar measure = {.fd = -1};

    if (write_context(&measure, runtime, err) < 0)
        return -1;
    client_write_head(&head, "POST", path, "application/x-tar", measure.size);
    scoped_fd int fd = client_begin(daemon->socket, &head, BUILD_PATIENCE_SECONDS, err);
    if (fd < 0 || write_context(&(struct tar){.fd = fd}, runtime, err) < 0 ||
        !client_ok(client_finish(fd, &reply, err)))
        return -1;
    return read_progress(reply.data, err);
}

/* Returns 1 if the engine has the image, and 0 if not. */
static int find(const struct daemon *daemon, const char *name, struct error *err)
{
    scoped_free char *path = xprintf("/images/%s/json", name);
    scoped_buf struct buf reply = {0};
    struct json image;
    int status = client_call(daemon->socket, "GET", path, (struct json){0}, &reply, err);

    if (status == 404)
        return 0;
    if (!client_ok(status) || json_parse(buf_str(&reply), reply.len, &image, err) < 0)
        return -1;
    if (json_count(json_get(json_get(image, "Config"), "Volumes")) > 0)
        return error_field(err, "invalid_field", "sandbox", "base_image",
                           "declares a volume, which would let code fill the host's disk");
    return 1;
}

static int ensure(const struct daemon *daemon, const char *base, const struct runtime *runtime,
                  struct error *err)
{
    scoped_free char *name = image_name(daemon, runtime);
    int found = find(daemon, name, err);

    if (found != 0)
        return found < 0 ? -1 : 0;
    log_info(NULL, "building the image %s from %s", name, base);
    if (build(daemon, name, base, runtime, err) == 0)
        return find(daemon, name, err) < 0 ? -1 : 0;
    if (runtime)
        return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                         "cannot build the runtime's image: %s", err->message);
    return error_set(
        err, ERR_UNAVAILABLE, "sandbox_unavailable",
        "cannot build the workers' image: %s. Name another sandbox.base_image, or in "
        "Reprise's source run: docker build -t %s --build-arg BASE=%s - <" WORKER_RECIPE,
        err->message, name, base);
}

int image_ensure(const struct daemon *daemon, const struct runtime *runtime, struct error *err)
{
    scoped_free char *worker = image_name(daemon, NULL);

    if (ensure(daemon, daemon->base_image, NULL, err) < 0)
        return -1;
    return runtime ? ensure(daemon, worker, runtime, err) : 0;
}
