#include "server/runner/files/output_files.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/journal/files/manifest.h"
#include "storage/blob_stream.h"

#include <string.h>
#include <sys/param.h>

#define MAX_STEP_FILES 1000
#define MAX_RUN_FILES 10000
#define RUN_ROOM_FACTOR 16 /* A run's artifacts may be this many times as large as a step's. */
#define MAX_SKIPS_LISTED 100

static const char *const reasons[] = {"not_a_file", "bad_name",   "too_large",
                                      "too_many",   "unreadable", NULL};

struct output_files {
    struct blobs *blobs;
    const char *project;
    output_files_stored *stored;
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

struct output_files *output_files_new(struct blobs *blobs, const char *project,
                                      const struct record *record, int64_t room,
                                      output_files_stored *stored, void *arg)
{
    struct output_files *output_files = xalloc(sizeof(*output_files));
    int64_t bytes_left = room * RUN_ROOM_FACTOR;
    int files_left = MAX_RUN_FILES;

    *output_files =
        (struct output_files){.blobs = blobs, .project = project, .stored = stored, .arg = arg};
    for (int i = 0; i < record->step_count; i++) {
        json_each (entry, record->steps[i]->artifacts) {
            scoped_free char *path = json_strdup(json_get(entry, "path"));
            map_put(&output_files->latest, path, (char *)json_get(entry, "digest").text + 1);
            bytes_left -= manifest_blob(entry).size;
            files_left--;
        }
    }
    output_files->bytes_left = MIN(room, bytes_left);
    output_files->files_left = MIN(MAX_STEP_FILES, files_left);
    json_open(&output_files->artifacts, NULL, '[');
    json_open(&output_files->skipped, NULL, '[');
    return output_files;
}

static void drop_writer(struct output_files *output_files)
{
    blob_writer_free(output_files->writer);
    output_files->writer = NULL;
}

void output_files_free(struct output_files *output_files)
{
    if (!output_files)
        return;
    drop_writer(output_files);
    map_free(&output_files->latest);
    map_free(&output_files->paths);
    buf_free(&output_files->artifacts);
    buf_free(&output_files->skipped);
    free(output_files);
}

static int skip(struct output_files *output_files, const char *path, size_t len, const char *reason)
{
    if (output_files->skips == MAX_SKIPS_LISTED)
        return 0;
    output_files->skips++;
    json_open(&output_files->skipped, NULL, '{');
    json_put_text(&output_files->skipped, "path", path, MIN(len, MANIFEST_MAX_PATH));
    json_put_str(&output_files->skipped, "reason", reason);
    json_close(&output_files->skipped, '}');
    return 0;
}

static void on_written(void *arg, const struct blob *blob, const struct error *err)
{
    struct output_files *output_files = arg;

    if (!err && !blob && output_files->due == 0) {
        blob_writer_finish(output_files->writer, on_written, output_files);
        return;
    }
    if (blob) {
        const char *before = map_get(&output_files->latest, output_files->path);
        if (!before || strncmp(before, blob->digest, DIGEST_SIZE - 1) != 0)
            manifest_put(&output_files->artifacts, output_files->path, blob);
        drop_writer(output_files);
    }
    output_files->stored(output_files->arg, err);
}

static int take_file(struct output_files *output_files, int64_t size, const char *path, size_t len)
{
    if (output_files->due > 0 || size < 0)
        return -1;
    output_files->due = size;
    if (manifest_path_fault(path, len))
        return skip(output_files, path, len, "bad_name");
    if (output_files->files_left <= 0)
        return skip(output_files, path, len, "too_many");
    if (size > output_files->bytes_left || size > BLOB_MAX_BYTES)
        return skip(output_files, path, len, "too_large");
    memcpy(output_files->path, path, len);
    output_files->path[len] = '\0';
    if (map_count_up(&output_files->paths, output_files->path) > 1)
        return -1;
    output_files->files_left--;
    output_files->bytes_left -= size;
    output_files->writer = blob_writer_new(output_files->blobs, output_files->project);
    blob_writer_expect(output_files->writer, size);
    if (size == 0)
        blob_writer_finish(output_files->writer, on_written, output_files);
    return size == 0;
}

static int take_piece(struct output_files *output_files, const char *body, size_t len)
{
    struct buf bytes = {0};

    if (len == 0 || (int64_t)len > output_files->due)
        return -1;
    output_files->due -= (int64_t)len;
    if (!output_files->writer)
        return 0;
    buf_add(&bytes, body, len);
    blob_write(output_files->writer, &bytes, on_written, output_files);
    return 1;
}

int output_files_take(struct output_files *output_files, struct json header, const char *body,
                      size_t len)
{
    struct json type = json_get(header, "type");

    if (json_is(type, "file"))
        return take_file(output_files, json_int(json_get(header, "size"), -1), body, len);
    if (json_is(type, "piece"))
        return take_piece(output_files, body, len);
    int reason = choice_index(json_get(header, "reason"), reasons);
    if (reason < 0)
        return -1;
    /* A file that shrank while it was being read ends this way. */
    output_files->due = 0;
    drop_writer(output_files);
    return skip(output_files, body, len, reasons[reason]);
}

struct blob_writer *output_files_writer(const struct output_files *output_files)
{
    return output_files->writer;
}

int output_files_finish(struct output_files *output_files, struct buf *out)
{
    if (output_files->due > 0)
        return -1;
    json_close(&output_files->artifacts, ']');
    json_close(&output_files->skipped, ']');
    json_open(out, NULL, '{');
    json_put(out, "artifacts", json_of(&output_files->artifacts));
    json_put(out, "skipped_outputs", json_of(&output_files->skipped));
    json_close(out, '}');
    return 0;
}
