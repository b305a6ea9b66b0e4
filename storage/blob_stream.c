#include "storage/blob_stream.h"

#include "base/id.h"

#include <assert.h>
#include <stdio.h>

struct blob_writer {
    struct offload *pool;
    char project[NAME_SIZE];
    struct blob_draft *draft;
    struct buf bytes;
    struct blob blob;
    int64_t expected, written;
    bool shared, expects, busy, abandoned, blocked;
    bool finishing, ended, has_more; /* The draft has ended; and more of it is to be published. */
    blob_written *done;
    void *arg;
};

struct blob_reader {
    struct offload *pool;
    char project[NAME_SIZE];
    struct blob_source *source;
    struct buf piece;
    bool busy, abandoned;
    blob_piece *done;
    void *arg;
};

struct blob_writer *blob_writer_new(struct blobs *blobs, const char *project)
{
    struct blob_writer *writer =
        xnew(struct blob_writer, .pool = blobs_pool(blobs), .draft = blob_draft_new(blobs),
             .shared = blobs_are_shared(blobs));

    snprintf(writer->project, NAME_SIZE, "%s", project ? project : "");
    return writer;
}

void blob_writer_expect(struct blob_writer *writer, int64_t size)
{
    writer->expects = true;
    writer->expected = size;
    blob_draft_expect(writer->draft, size);
}

static int add(void *arg, struct error *err)
{
    struct blob_writer *writer = arg;

    return blob_draft_add(writer->draft, buf_str(&writer->bytes), writer->bytes.len, err);
}

static int finish(void *arg, struct error *err)
{
    struct blob_writer *writer = arg;

    if (!writer->ended && blob_draft_end(writer->draft, &writer->blob, err) < 0)
        return -1;
    writer->ended = true;
    int more = blob_draft_publish_part(writer->draft, err);
    writer->has_more = more > 0;
    return more < 0 ? -1 : 0;
}

static bool may_retry(const struct blob_writer *writer, const struct error *err)
{
    if (!writer->finishing)
        return err->kind == ERR_DISK_FULL;
    return writer->shared && writer->ended && writer->expects &&
           (err->kind == ERR_DISK_FULL || err->kind == ERR_UNAVAILABLE);
}

static void on_written(void *arg, const struct error *err)
{
    struct blob_writer *writer = arg;
    struct blob blob = writer->blob;

    if (writer->has_more && !writer->abandoned) {
        offload_run(writer->pool, writer->project, finish, on_written, writer);
        return;
    }
    writer->busy = false;
    writer->blocked = err && may_retry(writer, err);
    writer->written += err ? 0 : (int64_t)writer->bytes.len;
    if (!writer->blocked || !writer->expected)
        buf_free(&writer->bytes);
    if (writer->abandoned)
        blob_writer_free(writer);
    else
        writer->done(writer->arg, !err && *blob.digest ? &blob : NULL, err);
}

static void start_writing(struct blob_writer *writer, offload_job *job, blob_written *done,
                          void *arg)
{
    assert(!writer->busy);
    writer->busy = true;
    writer->blocked = false;
    writer->finishing = job == finish;
    writer->done = done;
    writer->arg = arg;
    offload_run(writer->pool, writer->project, job, on_written, writer);
}

void blob_write(struct blob_writer *writer, struct buf *bytes, blob_written *done, void *arg)
{
    writer->bytes = *bytes;
    *bytes = (struct buf){0};
    start_writing(writer, add, done, arg);
}

bool blob_writer_blocked(const struct blob_writer *writer)
{
    return writer && writer->blocked;
}

int64_t blob_writer_wanted(const struct blob_writer *writer)
{
    return writer->expected - (writer->blocked ? writer->written : 0);
}

void blob_writer_retry(struct blob_writer *writer)
{
    start_writing(writer, writer->finishing ? finish : add, writer->done, writer->arg);
}

void blob_writer_finish(struct blob_writer *writer, blob_written *done, void *arg)
{
    start_writing(writer, finish, done, arg);
}

static int discard(void *arg, struct error *err)
{
    blob_draft_free(arg);
    return 0;
}

void blob_writer_free(struct blob_writer *writer)
{
    if (!writer)
        return;
    writer->abandoned = true;
    if (writer->busy)
        return;
    /* Removing a large file takes time. */
    offload_run(writer->pool, writer->project, discard, NULL, writer->draft);
    buf_free(&writer->bytes);
    free(writer);
}

struct blob_reader *blob_reader_new(struct blobs *blobs, const char *project,
                                    const struct blob *blob)
{
    struct blob_reader *reader =
        xnew(struct blob_reader, .pool = blobs_pool(blobs), .source = blob_source_new(blobs, blob));

    snprintf(reader->project, NAME_SIZE, "%s", project ? project : "");
    return reader;
}

static int read_piece(void *arg, struct error *err)
{
    struct blob_reader *reader = arg;

    return blob_source_read(reader->source, &reader->piece, err);
}

static void on_read(void *arg, const struct error *err)
{
    struct blob_reader *reader = arg;
    scoped_buf struct buf piece = reader->piece;

    reader->piece = (struct buf){0};
    reader->busy = false;
    if (reader->abandoned)
        blob_reader_free(reader);
    else
        reader->done(reader->arg, err ? NULL : &piece, err);
}

void blob_read(struct blob_reader *reader, blob_piece *done, void *arg)
{
    assert(!reader->busy);
    reader->busy = true;
    reader->done = done;
    reader->arg = arg;
    offload_run(reader->pool, reader->project, read_piece, on_read, reader);
}

void blob_reader_free(struct blob_reader *reader)
{
    if (!reader)
        return;
    reader->abandoned = true;
    if (reader->busy)
        return;
    blob_source_free(reader->source);
    free(reader);
}
