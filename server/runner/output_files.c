#include "server/runner/output_files.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/journal/manifest.h"
#include "storage/blob_stream.h"

#include <string.h>
#include <sys/param.h>

#define MAX_STEP_FILES 1000
#define MAX_RUN_FILES 10000
#define RUN_ROOM_FACTOR 16 /* A run's artifacts may be this many times as large as a step's. */
#define MAX_SKIPS_LISTED 100

static const char *const reasons[] = {"not_a_file", "bad_name",   "too_large",
                                      "too_many",   "unreadable", NULL};

struct intake {
    struct blobs *blobs;
    intake_stored *stored;
    void *arg;
    int64_t bytes_left;
    int files_left;
    struct map latest; /* By path, where the record has the digest that was captured last. */
    struct map paths;  /* Of this step. */
    struct buf artifacts, skipped;
    int skips;

    /* The file that is coming. */
    char path[MANIFEST_MAX_PATH + 1];
    int64_t due;
    struct blob_writer *writer; /* NULL if its bytes are thrown away. */
};

struct intake *intake_new(struct blobs *blobs, const struct record *record, int64_t room,
                          intake_stored *stored, void *arg)
{
    struct intake *intake = xalloc(sizeof(*intake));
    int64_t bytes_left = room * RUN_ROOM_FACTOR;
    int files_left = MAX_RUN_FILES;

    *intake = (struct intake){.blobs = blobs, .stored = stored, .arg = arg};
    for (int i = 0; i < record->step_count; i++) {
        json_each (entry, record->steps[i]->artifacts) {
            scoped_free char *path = json_strdup(json_get(entry, "path"));
            map_put(&intake->latest, path, (char *)json_get(entry, "digest").text + 1);
            bytes_left -= manifest_blob(entry).size;
            files_left--;
        }
    }
    intake->bytes_left = MIN(room, bytes_left);
    intake->files_left = MIN(MAX_STEP_FILES, files_left);
    json_open(&intake->artifacts, NULL, '[');
    json_open(&intake->skipped, NULL, '[');
    return intake;
}

static void drop_writer(struct intake *intake)
{
    blob_writer_free(intake->writer);
    intake->writer = NULL;
}

void intake_free(struct intake *intake)
{
    if (!intake)
        return;
    drop_writer(intake);
    map_free(&intake->latest);
    map_free(&intake->paths);
    buf_free(&intake->artifacts);
    buf_free(&intake->skipped);
    free(intake);
}

static int skip(struct intake *intake, const char *path, size_t len, const char *reason)
{
    if (intake->skips == MAX_SKIPS_LISTED)
        return 0;
    intake->skips++;
    json_open(&intake->skipped, NULL, '{');
    json_put_text(&intake->skipped, "path", path, MIN(len, MANIFEST_MAX_PATH));
    json_put_str(&intake->skipped, "reason", reason);
    json_close(&intake->skipped, '}');
    return 0;
}

static void on_written(void *arg, const struct blob *blob, const struct error *err)
{
    struct intake *intake = arg;

    if (!err && !blob && intake->due == 0) {
        blob_writer_finish(intake->writer, on_written, intake);
        return;
    }
    if (blob) {
        const char *before = map_get(&intake->latest, intake->path);
        if (!before || strncmp(before, blob->digest, DIGEST_SIZE - 1) != 0)
            manifest_put(&intake->artifacts, intake->path, blob);
        drop_writer(intake);
    }
    intake->stored(intake->arg, err);
}

static int take_file(struct intake *intake, int64_t size, const char *path, size_t len)
{
    if (intake->due > 0 || size < 0)
        return -1;
    intake->due = size;
    if (manifest_path_fault(path, len))
        return skip(intake, path, len, "bad_name");
    if (intake->files_left <= 0)
        return skip(intake, path, len, "too_many");
    if (size > intake->bytes_left || size > BLOB_MAX_BYTES)
        return skip(intake, path, len, "too_large");
    memcpy(intake->path, path, len);
    intake->path[len] = '\0';
    if (map_count_up(&intake->paths, intake->path) > 1)
        return -1;
    intake->files_left--;
    intake->bytes_left -= size;
    intake->writer = blob_writer_new(intake->blobs);
    if (size == 0)
        blob_writer_finish(intake->writer, on_written, intake);
    return size == 0;
}

static int take_piece(struct intake *intake, const char *body, size_t len)
{
    struct buf bytes = {0};

    if (len == 0 || (int64_t)len > intake->due)
        return -1;
    intake->due -= (int64_t)len;
    if (!intake->writer)
        return 0;
    buf_add(&bytes, body, len);
    blob_write(intake->writer, &bytes, on_written, intake);
    return 1;
}

int intake_take(struct intake *intake, struct json header, const char *body, size_t len)
{
    struct json type = json_get(header, "type");

    if (json_is(type, "file"))
        return take_file(intake, json_int(json_get(header, "size"), -1), body, len);
    if (json_is(type, "piece"))
        return take_piece(intake, body, len);
    int reason = choice_index(json_get(header, "reason"), reasons);
    if (reason < 0)
        return -1;
    /* A file that shrank while it was being read ends this way. */
    intake->due = 0;
    drop_writer(intake);
    return skip(intake, body, len, reasons[reason]);
}

int intake_finish(struct intake *intake, struct buf *out)
{
    if (intake->due > 0)
        return -1;
    json_close(&intake->artifacts, ']');
    json_close(&intake->skipped, ']');
    json_open(out, NULL, '{');
    json_put(out, "artifacts", json_of(&intake->artifacts));
    json_put(out, "skipped_outputs", json_of(&intake->skipped));
    json_close(out, '}');
    return 0;
}
