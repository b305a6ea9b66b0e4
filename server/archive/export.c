#include "server/archive/export.h"

#include "base/base64.h"
#include "base/json/write.h"
#include "server/journal/run_blobs.h"
#include "storage/store.h"
#include "storage/tables/imports.h"
#include "storage/tables/journal.h"

#include <string.h>

struct exporter {
    struct store *store;
    struct blobs *blobs;
    char *project, *run;

    int64_t events, events_sent; /* Both 0 before the first read. */
    struct run_blobs list;
    size_t blobs_sent;
    struct blob_source *source;
    int64_t offset;
    struct buf trailer; /* Empty once it is sent. */

    struct buf piece;
    bool busy, abandoned;
    blob_piece *done;
    void *arg;
};

struct exporter *exporter_new(struct store *store, struct blobs *blobs, const char *project,
                              const char *run)
{
    struct exporter *exporter = xalloc(sizeof(*exporter));

    *exporter = (struct exporter){
        .store = store, .blobs = blobs, .project = xstrdup(project), .run = xstrdup(run)};
    return exporter;
}

void exporter_free(struct exporter *exporter)
{
    exporter->abandoned = true;
    if (exporter->busy)
        return;
    blob_source_free(exporter->source);
    run_blobs_free(&exporter->list);
    buf_free(&exporter->trailer);
    free(exporter->project);
    free(exporter->run);
    free(exporter);
}

static struct buf line_begin(void)
{
    struct buf line = {0};

    json_open(&line, NULL, '{');
    return line;
}

static void line_end(struct buf *line, struct buf *out)
{
    json_close(line, '}');
    buf_add(out, line->data, line->len);
    buf_putc(out, '\n');
    buf_free(line);
}

static void put_seal(struct buf *line, const struct seal *seal)
{
    json_open(line, NULL, '{');
    json_put_str(line, "public_key", seal->public_key);
    json_put_str(line, "signature", seal->signature);
    json_close(line, '}');
}

static int write_trailer(struct db *db, struct exporter *exporter, const struct record *record,
                         struct error *err)
{
    scoped_free struct seal *seals = NULL;
    struct seal origin;
    size_t count = 0;

    if (journal_read_seals(db, record->id, &seals, &count, err) < 0 ||
        imports_origin(db, record->id, &origin, err) < 0)
        return -1;
    if (!count)
        return error_set(err, ERR_CONFLICT, "journal_damaged", "%s has no seal", record->id);
    struct buf line = line_begin();
    json_put_int(&line, "events", record->event_count);
    json_put_str(&line, "head", record->events[record->event_count - 1].hash);
    json_open(&line, "seals", '[');
    for (int is_origin = 1; is_origin >= 0; is_origin--)
        for (size_t i = 0; i < count; i++)
            if ((strcmp(seals[i].public_key, origin.public_key) == 0) == is_origin)
                put_seal(&line, &seals[i]);
    json_close(&line, ']');
    line_end(&line, &exporter->trailer);
    return 0;
}

/* The record is read to check it, and let go: a slow client should not keep it in memory. */
static int write_header(struct db *db, void *arg, struct error *err)
{
    struct exporter *exporter = arg;
    scoped_record struct record *record = journal_load(db, exporter->run, err);

    if (!record)
        return -1;
    if (!record_ended(record))
        return error_set(err, ERR_CONFLICT, "run_not_finished",
                         "%s is still %s; wait for it to end, or cancel it", record->id,
                         run_status_names[record->status]);
    for (int64_t seq = 1; seq <= record->event_count; seq++)
        if (run_blobs_add(&exporter->list, record, seq, err) < 0)
            return -1;
    exporter->events = record->event_count;
    struct buf line = line_begin();
    json_put_str(&line, "format", EXPORT_FORMAT);
    json_put_int(&line, "version", EXPORT_VERSION);
    json_put_str(&line, "run", record->id);
    line_end(&line, &exporter->piece);
    return write_trailer(db, exporter, record, err);
}

static int write_event(void *arg, const struct stored_event *event, struct error *err)
{
    struct exporter *exporter = arg;
    struct buf line = line_begin();

    json_put_int(&line, "seq", event->seq);
    json_put_str(&line, "type", event->type);
    json_put_int(&line, "at", event->at);
    json_put_str(&line, "hash", event->hash);
    json_put(&line, "data", (struct json){event->data, event->data_len});
    line_end(&line, &exporter->piece);
    exporter->events_sent = event->seq;
    return exporter->piece.len >= BLOB_PIECE_BYTES;
}

static int write_events(struct db *db, void *arg, struct error *err)
{
    struct exporter *exporter = arg;

    if (journal_read(db, exporter->run, exporter->events_sent, write_event, exporter, err) < 0)
        return -1;
    return exporter->piece.len ? 0
                               : error_set(err, ERR_NOT_FOUND, "not_found",
                                           "%s was deleted during its export", exporter->run);
}

static int write_blob_piece(struct exporter *exporter, struct error *err)
{
    const struct blob *blob = &exporter->list.items[exporter->blobs_sent]->blob;
    scoped_buf struct buf bytes = {0};

    if (!exporter->source)
        exporter->source = blob_source_new(exporter->blobs, blob);
    if (blob_source_read(exporter->source, &bytes, err) < 0)
        return -1;
    scoped_buf struct buf text = {0};
    base64_encode(&text, buf_str(&bytes), bytes.len);
    struct buf line = line_begin();
    json_put_str(&line, "blob", blob->digest);
    json_put_int(&line, "offset", exporter->offset);
    json_put_str(&line, "base64", buf_str(&text));
    line_end(&line, &exporter->piece);
    exporter->offset += (int64_t)bytes.len;
    if (exporter->offset == blob->size) {
        blob_source_free(exporter->source);
        exporter->source = NULL;
        exporter->offset = 0;
        exporter->blobs_sent++;
    }
    return 0;
}

static int write_rest(void *arg, struct error *err)
{
    struct exporter *exporter = arg;

    if (exporter->blobs_sent < exporter->list.count)
        return write_blob_piece(exporter, err);
    exporter->piece = exporter->trailer;
    exporter->trailer = (struct buf){0};
    return 0;
}

static void on_piece(void *arg, const struct error *err)
{
    struct exporter *exporter = arg;
    scoped_buf struct buf piece = exporter->piece;

    exporter->piece = (struct buf){0};
    exporter->busy = false;
    if (exporter->abandoned)
        exporter_free(exporter);
    else
        exporter->done(exporter->arg, err ? NULL : &piece, err);
}

void exporter_read(struct exporter *exporter, blob_piece *done, void *arg)
{
    exporter->busy = true;
    exporter->done = done;
    exporter->arg = arg;
    if (!exporter->events)
        store_read(exporter->store, exporter->project, write_header, on_piece, exporter);
    else if (exporter->events_sent < exporter->events)
        store_read(exporter->store, exporter->project, write_events, on_piece, exporter);
    else
        offload_run(blobs_pool(exporter->blobs), exporter->project, write_rest, on_piece, exporter);
}
