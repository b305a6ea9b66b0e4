#include "server/sandbox/bundle.h"

#include "base/embedded.h"
#include "base/mem.h"
#include "server/sandbox/backend.h"

#include <assert.h>
#include <event2/buffer.h>
#include <string.h>

struct bundle {
    const struct runtime *runtime;
    int64_t build; /* Of the interpreter, which may be upgraded under a running server. */
    struct buf bytecode;
};

static struct bundle *bundle_of(struct bundles *bundles, const struct runtime *runtime)
{
    for (size_t i = 0; i < bundles->count; i++)
        if (bundles->items[i].runtime == runtime)
            return &bundles->items[i];
    struct bundle *bundle = array_push(bundles->items, bundles->count);
    *bundle = (struct bundle){.runtime = runtime};
    return bundle;
}

static void send_modules(struct evbuffer *output, struct json header, const struct buf *body)
{
    struct error err;
    int status = frame_write(output, header, body->data, body->len, &err);

    assert(status == 0); /* Bytecode came in a frame, and the source is smaller. */
}

static void send_source(struct evbuffer *output)
{
    scoped_buf struct buf source = {0};

    for (const struct embedded *file = embedded_files; file->path; file++) {
        if (strncmp(file->path, WORKER_FOLDER, strlen(WORKER_FOLDER)) != 0 ||
            strcmp(file->path, WORKER_BOOT) == 0)
            continue;
        const char *name = file->path + strlen(WORKER_FOLDER);
        buf_add(&source, name, strlen(name) - strlen(".py"));
        buf_putc(&source, '\0');
        buf_add(&source, file->text, strlen(file->text) + 1);
    }
    send_modules(output, JSON_LITERAL("{\"type\":\"source\"}"), &source);
}

bool bundles_take_frame(struct bundles *bundles, const struct runtime *runtime,
                        const struct frame *frame, struct evbuffer *output)
{
    struct json type = json_get(frame->header, "type");
    int64_t build = json_int(json_get(frame->header, "build"), 0);
    struct bundle *bundle = bundle_of(bundles, runtime);

    if (json_is(type, "compiled")) {
        bundle->build = build;
        buf_truncate(&bundle->bytecode, 0);
        buf_add(&bundle->bytecode, frame->body, frame->body_len);
    } else if (!json_is(type, "boot") || evbuffer_get_length(output) > 0) {
        return false;
    } else if (bundle->bytecode.len && bundle->build == build) {
        send_modules(output, JSON_LITERAL("{\"type\":\"bytecode\"}"), &bundle->bytecode);
    } else {
        send_source(output);
    }
    return true;
}

void bundles_free(struct bundles *bundles)
{
    for (size_t i = 0; i < bundles->count; i++)
        buf_free(&bundles->items[i].bytecode);
    free(bundles->items);
    *bundles = (struct bundles){0};
}
