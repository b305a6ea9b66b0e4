#include "server/sandbox/docker/image.h"

#include "base/embedded.h"
#include "base/log.h"
#include "base/mem.h"
#include "server/sandbox/docker/api.h"
#include "server/sandbox/docker/tar.h"
#include "server/sandbox/runtime.h"

#include <string.h>

#define WORKER_DOCKERFILE "docker/worker.Dockerfile"
#define RUNTIME_DOCKERFILE "docker/runtime.Dockerfile"
/* The builder colours what a command writes to standard error. */
#define RED "\033[91m"

char *image_name(const struct daemon *daemon, const struct runtime *runtime)
{
    scoped_free char *sources =
        xprintf("%s\n%s%s", daemon->base_image, embedded_text(WORKER_DOCKERFILE),
                runtime ? embedded_text(RUNTIME_DOCKERFILE) : "");
    char digest[DIGEST_SIZE];

    sha256_hex(sources, strlen(sources), digest);
    if (runtime)
        return xprintf("reprise-runtime:%s-%.16s", runtime->digest, digest);
    return xprintf("reprise-worker:%.16s", digest);
}

static const char *last_line(struct buf *text)
{
    while (text->len > 0 && text->data[text->len - 1] == '\n')
        buf_truncate(text, text->len - 1);
    const char *newline = strrchr(buf_str(text), '\n');
    return newline ? newline + 1 : buf_str(text);
}

struct progress {
    struct buf errors; /* What the current step wrote to standard error; it comes in any pieces. */
    struct error failure;
};

/* A build that fails still has the status 200. The cause is among its lines of progress. */
static void on_progress(void *arg, const cJSON *line)
{
    struct progress *progress = arg;
    const char *text = TREE_TEXT(line, "stream");
    const cJSON *failure = TREE_GET(line, "errorDetail", "message") ?: TREE_GET(line, "error");

    if (failure)
        error_set(&progress->failure, ERR_UNAVAILABLE, "sandbox_unavailable", "%.400s",
                  progress->errors.len ? last_line(&progress->errors) : tree_text(failure));
    else if (strncmp(text, RED, strlen(RED)) == 0)
        buf_add(&progress->errors, text + strlen(RED), strcspn(text + strlen(RED), "\033"));
    else if (strncmp(text, "Step ", strlen("Step ")) == 0)
        buf_free(&progress->errors);
}

static int build(const struct daemon *daemon, const char *name, const char *base,
                 const struct runtime *runtime, struct error *err)
{
    scoped_free char *start = xprintf("/build?t=%s&forcerm=1&buildargs=", name);
    scoped_free char *path = docker_query(start, TREE_OBJECT({"BASE", tree_string(base)}));
    struct progress progress = {0};
    struct tar *context = runtime
                              ? tar_open(embedded_text(RUNTIME_DOCKERFILE), runtime->directory, err)
                              : tar_open(embedded_text(WORKER_DOCKERFILE), NULL, err);

    if (!context)
        return -1;
    int status = docker_upload(&daemon->engine, path, context, on_progress, &progress, err);
    buf_free(&progress.errors);
    if (progress.failure.code)
        *err = progress.failure;
    return tar_close(context, err) < 0 || progress.failure.code ? -1 : status;
}

/* Returns 1 if Docker has the image, and 0 if not. */
static int find(const struct daemon *daemon, const char *name, struct error *err)
{
    scoped_free char *path = xprintf("/images/%s/json", name);
    scoped_tree cJSON *image = NULL;

    if (docker_call(&daemon->engine, "GET", path, NULL, &image, err) < 0)
        return err->kind == ERR_NOT_FOUND ? 0 : -1;
    if (tree_first(TREE_GET(image, "Config", "Volumes")))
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
    if (err->kind == ERR_EXHAUSTED)
        return -1;
    if (runtime)
        return error_set(err, ERR_UNAVAILABLE, "sandbox_unavailable",
                         "cannot build the runtime's image: %s", err->message);
    return error_set(
        err, ERR_UNAVAILABLE, "sandbox_unavailable",
        "cannot build the workers' image: %s. Name another sandbox.base_image, or in "
        "Reprise's source run: docker build -t %s --build-arg BASE=%s - <" WORKER_DOCKERFILE,
        err->message, name, base);
}

int image_ensure(const struct daemon *daemon, const struct runtime *runtime, struct error *err)
{
    scoped_free char *worker = image_name(daemon, NULL);

    if (ensure(daemon, daemon->base_image, NULL, err) < 0)
        return -1;
    return runtime ? ensure(daemon, worker, runtime, err) : 0;
}
