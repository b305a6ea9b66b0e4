#include "server/sandbox/bundle.h"

#include "base/clock.h"
#include "base/embedded.h"
#include "base/json/write.h"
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

struct pause {
    const struct runtime *runtime;
    const char *preload;
    int64_t until_ms;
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

static void send_modules(struct evbuffer *output, const char *type, const struct boot_order *order,
                         const struct buf *body)
{
    scoped_buf struct buf header = {0};
    struct error err;

    json_open(&header, NULL, '{');
    json_put_str(&header, "type", type);
    json_put_optional(&header, "preload", order->preload);
    json_put_bool(&header, "template", order->is_template);
    json_close(&header, '}');
    int status = frame_write(output, json_of(&header), body->data, body->len, &err);

    assert(status == 0); /* Bytecode came in a frame, and the source is smaller. */
}

static void send_source(struct evbuffer *output, const struct boot_order *order)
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
    send_modules(output, "source", order, &source);
}

bool bundles_take_frame(struct bundles *bundles, const struct boot_order *order,
                        const struct frame *frame, struct evbuffer *output)
{
    struct json type = json_get(frame->header, "type");
    int64_t build = json_int(json_get(frame->header, "build"), 0);
    struct bundle *bundle = bundle_of(bundles, order->runtime);

    if (json_is(type, "compiled")) {
        bundle->build = build;
        buf_truncate(&bundle->bytecode, 0);
        buf_add(&bundle->bytecode, frame->body, frame->body_len);
    } else if (!json_is(type, "boot") || evbuffer_get_length(output) > 0) {
        return false;
    } else if (bundle->bytecode.len && bundle->build == build) {
        send_modules(output, "bytecode", order, &bundle->bytecode);
    } else {
        send_source(output, order);
    }
    return true;
}

static struct pause *pause_of(const struct bundles *bundles, const struct sandbox_spec *spec)
{
    for (size_t i = 0; i < bundles->pause_count; i++)
        if (bundles->pauses[i].runtime == spec->runtime &&
            bundles->pauses[i].preload == spec->preload.text)
            return &bundles->pauses[i];
    return NULL;
}

void bundles_pause_preloading(struct bundles *bundles, const struct sandbox_spec *spec, int64_t ms)
{
    struct pause *pause = pause_of(bundles, spec);

    if (!pause)
        pause = array_push(bundles->pauses, bundles->pause_count);
    *pause = (struct pause){spec->runtime, spec->preload.text, clock_monotonic_ms() + ms};
}

bool bundles_may_preload(const struct bundles *bundles, const struct sandbox_spec *spec)
{
    const struct pause *pause = pause_of(bundles, spec);

    return !pause || clock_monotonic_ms() >= pause->until_ms;
}

void bundles_free(struct bundles *bundles)
{
    for (size_t i = 0; i < bundles->count; i++)
        buf_free(&bundles->items[i].bytecode);
    free(bundles->items);
    free(bundles->pauses);
    *bundles = (struct bundles){0};
}
