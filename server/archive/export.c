#include "server/archive/export.h"

#include "base/base64.h"
#include "base/json/write.h"
#include "server/journal/files/run_blobs.h"
#include "server/journal/turns.h"
#include "storage/directory/meta.h"
#include "storage/index/outlines.h"
#include "storage/index/steps.h"
#include "storage/tables/imports.h"
#include "storage/tables/journal.h"
#include "storage/tables/runs.h"

#include <string.h>

struct run_export {
    struct blobs *blobs;
    char *id;
    struct turn_name *turns; /* NULL before the first read. They are written from the last. */
    int turn_count, turns_left;

    const char *run;             /* The turn at hand. */
    int64_t events, events_sent; /* Both 0 before it has begun. */
    struct expansion lines;
    struct run_blobs list;
    size_t blobs_sent;
    struct blob_source *source;
    int64_t offset;
    struct buf trailer;
};

struct run_export *export_new(struct blobs *blobs, const char *run)
{
    return xnew(struct run_export, .blobs = blobs, .id = xstrdup(run));
}

void export_free(void *arg)
{
    struct run_export *export = arg;

    expansion_free(&export->lines);
    blob_source_free(export->source);
    run_blobs_free(&export->list);
    buf_free(&export->trailer);
    free(export->turns);
    free(export->id);
    free(export);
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

static int write_trailer(struct db *db, struct run_export *export, const char *head,
                         struct error *err)
{
    scoped_free struct seal *seals = NULL;
    struct seal origin;
    size_t count = 0;

    if (journal_read_seals(db, export->run, &seals, &count, err) < 0 ||
        imports_origin(db, export->run, &origin, err) < 0 ||
        (!*origin.public_key && meta_get(db, META_SIGNING_KEY, origin.public_key, err) < 0))
        return -1;
    if (!count)
        return error_set(err, ERR_CONFLICT, "journal_damaged", "%s has no seal", export->run);
    struct buf line = line_begin();
    json_put_int(&line, "events", export->events);
    json_put_str(&line, "head", head);
    json_open(&line, "seals", '[');
    for (int is_origin = 1; is_origin >= 0; is_origin--)
        for (size_t i = 0; i < count; i++)
            if ((strcmp(seals[i].public_key, origin.public_key) == 0) == is_origin)
                put_seal(&line, &seals[i]);
    json_close(&line, ']');
    line_end(&line, &export->trailer);
    return 0;
}

/* Leaves out its data. */
static int read_last_event(struct db *db, const char *run, int64_t seq, struct journal_event *last,
                           struct error *err)
{
    int status = outlines_get(db, run, seq, last, err);

    free((char *)last->data.text);
    last->data = (struct json){0};
    return status;
}

static int begin_turn(struct db *db, struct run_export *export, struct buf *piece,
                      struct error *err)
{
    const struct turn_name *turn = &export->turns[--export->turns_left];
    struct journal_event last;
    struct run_size size;

    export->run = turn->run;
    if (steps_measure(db, turn->run, &size, err) < 0 ||
        read_last_event(db, turn->run, size.events, &last, err) < 0 ||
        (export->turns_left &&
         turn_check_head(export->id, turn->run, last.hash, turn->head, err) < 0))
        return -1;
    export->events = size.events;
    if (export->turn_count > 1) {
        struct buf line = line_begin();
        json_put_str(&line, "turn", turn->run);
        line_end(&line, piece);
    }
    return write_trailer(db, export, last.hash, err);
}

static int write_header(struct db *db, struct run_export *export, struct buf *piece,
                        struct error *err)
{
    struct journal_event last;
    struct run_brief brief;
    struct run_size size;

    if (steps_open(db, export->id, &size, err) < 0 || runs_brief(db, export->id, &brief, err) < 0 ||
        read_last_event(db, export->id, size.events, &last, err) < 0)
        return -1;
    if (last.type != EVENT_RUN_FINISHED)
        return error_set(err, ERR_CONFLICT, "run_not_finished",
                         "%s is still %s; wait for it to end, or cancel it", export->id,
                         brief.status);
    if (journal_list_turns(db, export->id, &export->turns, &export->turn_count, err) < 0)
        return -1;
    export->turns_left = export->turn_count;
    struct buf line = line_begin();
    json_put_str(&line, "format", EXPORT_FORMAT);
    json_put_int(&line, "version", export->turn_count > 1 ? EXPORT_VERSION : 1);
    json_put_str(&line, "run", export->id);
    line_end(&line, piece);
    return begin_turn(db, export, piece, err);
}

static int write_event(void *arg, const struct stored_event *event, size_t size, struct error *err)
{
    struct run_export *export = arg;

    if (run_blobs_add(&export->list, event, err) < 0)
        return -1;
    struct buf line = line_begin();
    json_put_int(&line, "seq", event->seq);
    json_put_str(&line, "type", event->type);
    json_put_int(&line, "at", event->at);
    json_put_str(&line, "hash", event->hash);
    json_put(&line, "data", (struct json){event->data, event->data_len});
    line_end(&line, &export->lines.text);
    export->events_sent = event->seq;
    return export->lines.text.len >= EXPANSION_PIECE / 2 || event->seq == export->events;
}

static int write_events(struct db *db, struct run_export *export, struct buf *piece,
                        struct error *err)
{
    int found =
        export->lines.at < export->lines.text.len
            ? 1
            : outlines_read(db, export->run, export->events_sent, true, write_event, export, err);

    if (found == 0)
        return error_set(err, ERR_CONFLICT, "journal_damaged", "the journal of %s was cut short",
                         export->run);
    return found < 0 ? -1 : expansion_read(db, export->run, &export->lines, piece, err);
}

static int write_blob_piece(struct run_export *export, struct buf *piece, struct error *err)
{
    const struct blob *blob = &export->list.items[export->blobs_sent]->blob;
    scoped_buf struct buf bytes = {0};

    if (!export->source)
        export->source = blob_source_new(export->blobs, blob);
    if (blob_source_read(export->source, &bytes, err) < 0)
        return -1;
    scoped_buf struct buf text = {0};
    base64_encode(&text, buf_str(&bytes), bytes.len);
    struct buf line = line_begin();
    json_put_str(&line, "blob", blob->digest);
    json_put_int(&line, "offset", export->offset);
    json_put_str(&line, "base64", buf_str(&text));
    line_end(&line, piece);
    export->offset += (int64_t)bytes.len;
    if (export->offset == blob->size) {
        blob_source_free(export->source);
        export->source = NULL;
        export->offset = 0;
        export->blobs_sent++;
    }
    return 0;
}

/* A run that has ended never changes, so pieces of different moments fit, unless it is deleted. */
static int explain_failure(struct db *db, const struct run_export *export, struct error *err)
{
    struct error gone;

    if (runs_brief(db, export->id, &(struct run_brief){0}, &gone) < 0 && gone.kind == ERR_NOT_FOUND)
        error_set(err, ERR_NOT_FOUND, "not_found", "%s was deleted during its export", export->id);
    return -1;
}

int export_read(struct db *db, void *arg, struct buf *piece, struct error *err)
{
    struct run_export *export = arg;
    int status;

    if (!export->turns)
        return write_header(db, export, piece, err) < 0 ? -1 : 1;
    if (!export->events) {
        status = begin_turn(db, export, piece, err);
    } else if (export->events_sent < export->events || export->lines.at < export->lines.text.len) {
        status = write_events(db, export, piece, err);
    } else if (export->blobs_sent < export->list.count) {
        status = write_blob_piece(export, piece, err);
    } else {
        buf_add(piece, export->trailer.data, export->trailer.len);
        buf_free(&export->trailer);
        export->events = export->events_sent = 0;
        return export->turns_left > 0;
    }
    return status < 0 ? explain_failure(db, export, err) : 1;
}
