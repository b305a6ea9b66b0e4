#include "server/runner/files/checkpoint_parts.h"

#include "base/json/write.h"
#include "base/log.h"
#include "storage/blob_stream.h"

struct checkpoint_parts {
    struct blobs *blobs;
    const char *project;
    checkpoint_parts_stored *stored;
    void *arg;
    int64_t room;
    int count;
    bool failed;
    struct buf list;

    /* The part that is coming. */
    int64_t due;
    struct blob_writer *writer; /* NULL if its bytes are thrown away. */
};

struct checkpoint_parts *checkpoint_parts_new(struct blobs *blobs, const char *project,
                                              int64_t room, checkpoint_parts_stored *stored,
                                              void *arg)
{
    return xnew(struct checkpoint_parts, blobs, project, stored, arg, room);
}

void checkpoint_parts_free(struct checkpoint_parts *parts)
{
    if (!parts)
        return;
    blob_writer_free(parts->writer);
    buf_free(&parts->list);
    free(parts);
}

static void on_written(void *arg, const struct blob *blob, const struct error *err)
{
    struct checkpoint_parts *parts = arg;

    if (!err && !blob && parts->due == 0) {
        blob_writer_finish(parts->writer, on_written, parts);
        return;
    }
    if (blob_writer_blocked(parts->writer)) {
        parts->stored(parts->arg, err);
        return;
    }
    if (err)
        log_warn(NULL, "cannot store a checkpoint: %s", err->message);
    if (blob) {
        json_open(&parts->list, NULL, '{');
        json_put_str(&parts->list, "digest", blob->digest);
        json_put_int(&parts->list, "size", blob->size);
        json_close(&parts->list, '}');
    }
    if (err || blob) {
        parts->failed = err != NULL;
        blob_writer_free(parts->writer);
        parts->writer = NULL;
    }
    parts->stored(parts->arg, NULL);
}

int checkpoint_parts_take(struct checkpoint_parts *parts, struct json header, const char *body,
                          size_t len)
{
    struct buf bytes = {0};

    if (json_is(json_get(header, "type"), "part")) {
        int64_t size = json_int(json_get(header, "size"), 0);
        if (parts->due > 0 || size <= 0 || size > parts->room ||
            ++parts->count > CHECKPOINT_MAX_PARTS)
            return -1;
        parts->room -= parts->due = size;
        parts->writer = parts->failed ? NULL : blob_writer_new(parts->blobs, parts->project);
        if (parts->writer)
            blob_writer_expect(parts->writer, size);
        return 0;
    }
    if (len == 0 || (int64_t)len > parts->due)
        return -1;
    parts->due -= (int64_t)len;
    if (!parts->writer)
        return 0;
    buf_add(&bytes, body, len);
    blob_write(parts->writer, &bytes, on_written, parts);
    return 1;
}

struct blob_writer *checkpoint_parts_writer(const struct checkpoint_parts *parts)
{
    return parts->writer;
}

void checkpoint_parts_list(const struct checkpoint_parts *parts, struct buf *out)
{
    json_open(out, NULL, '[');
    buf_add(out, parts->list.data, parts->list.len);
    json_close(out, ']');
}
