#include "server/archive/import.h"

#include "base/clock.h"
#include "base/json/write.h"
#include "base/log.h"
#include "server/archive/export_reader.h"
#include "server/runner/commit.h"
#include "server/views/render.h"
#include "storage/store.h"
#include "storage/tables/files.h"
#include "storage/tables/imports.h"
#include "storage/tables/journal.h"
#include "storage/tables/runs.h"

#include <string.h>

/* The file's run, or a turn before it. */
struct imported_turn {
    char id[ID_SIZE], head[DIGEST_SIZE];
    int64_t events;
    bool is_new;
    struct commit *commit;
    struct buf shown; /* What render_head() gives. */
    struct seal *seals;
    size_t seal_count;
};

struct importer {
    struct store *store;
    struct offload *pool;
    const struct seal_key *key;
    struct blobs *blobs;
    char *author, *project, *file;
    struct buf bytes;
    struct blob_source *source; /* Or NULL. */
    struct export_reader *reader;
    bool all_read, is_new;
    struct imported_turn *turns;
    size_t turn_count;
    import_done *done; /* NULL once cancelled. */
    void *arg;
};

static int discard(void *arg, struct error *err)
{
    struct importer *importer = arg;

    for (size_t i = 0; i < importer->turn_count; i++) {
        commit_free(importer->turns[i].commit);
        buf_free(&importer->turns[i].shown);
        free(importer->turns[i].seals);
    }
    free(importer->turns);
    export_reader_free(importer->reader);
    blob_source_free(importer->source);
    buf_free(&importer->bytes);
    free(importer->author);
    free(importer->project);
    free(importer->file);
    free(importer);
    return 0;
}

static void finish(void *arg, const struct error *err)
{
    struct importer *importer = arg;

    if (importer->done)
        importer->done(importer->arg, err ? NULL : export_reader_record(importer->reader)->id,
                       importer->is_new, err);
    offload_run(importer->pool, importer->project, discard, NULL, importer);
}

/* Finishes the import unless it can go on. */
static bool goes_on(struct importer *importer, const struct error *err)
{
    bool stops = err || !importer->done;

    if (stops)
        finish(importer, err);
    return !stops;
}

struct tail {
    const char *hash;
    bool same;
};

static int compare_tail(void *arg, const struct stored_event *event, struct error *err)
{
    struct tail *tail = arg;

    tail->same = strcmp(event->hash, tail->hash) == 0;
    return !tail->same;
}

static int require_same(struct db *db, const struct imported_turn *turn, struct error *err)
{
    struct tail tail = {turn->head};

    if (journal_read(db, turn->id, turn->events - 1, compare_tail, &tail, err) < 0)
        return -1;
    return tail.same ? 0
                     : error_set(err, ERR_CONFLICT, "run_exists",
                                 "this server has another journal under the id %s", turn->id);
}

static int look_for_turn(struct db *db, const struct importer *importer, struct imported_turn *turn,
                         struct error *err)
{
    const char *family = export_reader_record(importer->reader)->family;
    struct run_brief existing;

    turn->is_new = runs_brief(db, turn->id, &existing, err) < 0;
    if (turn->is_new && err->kind != ERR_NOT_FOUND)
        return -1;
    int elsewhere = turn->is_new ? runs_family_elsewhere(db, importer->project, family, err)
                                 : strcmp(existing.project, importer->project) != 0;
    if (elsewhere)
        return elsewhere < 0
                   ? -1
                   : error_set(err, ERR_CONFLICT, "run_exists",
                               "%s, or its family, is in another project of this server", turn->id);
    return turn->is_new ? 0 : require_same(db, turn, err);
}

/* A family's ledger decides which of its writes are sent. A file has no say in that for runs that
 * were made here, nor while the ledger is in use. */
static int admit(struct db *db, void *arg, struct error *err)
{
    struct importer *importer = arg;
    const struct record *record = export_reader_record(importer->reader);
    struct family_census census;

    importer->is_new = false;
    for (size_t i = 0; i < importer->turn_count; i++) {
        if (look_for_turn(db, importer, &importer->turns[i], err) < 0)
            return -1;
        importer->is_new |= importer->turns[i].is_new;
    }
    if (!importer->is_new)
        return 0;
    if (imports_census(db, record->family, &census, err) < 0)
        return -1;
    if (census.made_here)
        return error_set(err, ERR_CONFLICT, "family_is_local",
                         "%s belongs to the family %s, which has runs that were made on this "
                         "server, and an import may not change their ledger of writes; import it "
                         "into another data directory",
                         record->id, record->family);
    if (census.under_way)
        return error_set(err, ERR_CONFLICT, "family_busy",
                         "a run of the family %s is under way; import %s when it has ended",
                         record->family, record->id);
    return 0;
}

static int store_turn(struct db *db, const struct importer *importer,
                      const struct imported_turn *turn, struct error *err)
{
    struct import_row row = {turn->id, importer->author, clock_unix_ms(),
                             turn->seals[0].public_key};
    scoped_buf struct buf head = {0};

    if (imports_add(db, &row, err) < 0 ||
        commit_store(db, importer->project, turn->commit, err) < 0)
        return -1;
    for (size_t i = 0; i < turn->seal_count; i++)
        if (journal_add_seal(db, turn->id, &turn->seals[i], err) < 0)
            return -1;
    json_open(&head, NULL, '{');
    json_put_members(&head, json_of(&turn->shown), NULL);
    json_open(&head, "imported", '{');
    json_put_str(&head, "by", row.author);
    json_put_time(&head, "at", row.at);
    json_put_str(&head, "signer", row.public_key);
    json_close(&head, '}');
    json_close(&head, '}');
    return imports_set_head(db, turn->id, json_of(&head), err);
}

static int store_run(struct db *db, void *arg, struct error *err)
{
    struct importer *importer = arg;

    /* Again, since the first look was in another transaction. */
    if (runs_lock_family(db, export_reader_record(importer->reader)->family, err) < 0 ||
        admit(db, importer, err) < 0)
        return -1;
    for (size_t i = 0; i < importer->turn_count; i++) {
        const struct imported_turn *turn = &importer->turns[i];
        if (turn->is_new && store_turn(db, importer, turn, err) < 0)
            return -1;
    }
    return 0;
}

static void on_stored(void *arg, const struct error *err)
{
    struct importer *importer = arg;

    if (!err && importer->is_new)
        log_info(export_reader_record(importer->reader)->id, "imported by %s", importer->author);
    finish(importer, err);
}

static int publish(void *arg, struct error *err)
{
    struct importer *importer = arg;

    return export_reader_publish(importer->reader, err);
}

static void on_published(void *arg, const struct error *err)
{
    struct importer *importer = arg;

    if (goes_on(importer, err))
        store_write(importer->store, store_run, on_stored, importer);
}

static void on_admitted(void *arg, const struct error *err)
{
    struct importer *importer = arg;

    if (goes_on(importer, err))
        offload_run(importer->pool, importer->project, publish, on_published, importer);
}

static void take_turn(void *arg, const struct record *record, const struct verification *found)
{
    struct importer *importer = arg;
    struct imported_turn *turn = array_push(importer->turns, importer->turn_count);

    memcpy(turn->id, record->id, ID_SIZE);
    memcpy(turn->head, found->head, DIGEST_SIZE);
    turn->events = found->events;
    turn->commit = commit_new(record, 0, importer->key);
    render_head(&turn->shown, record);
    for (size_t i = 0; i < found->seal_count; i++)
        *array_push(turn->seals, turn->seal_count) = found->seals[i];
}

static int read_piece(void *arg, struct error *err)
{
    struct importer *importer = arg;
    struct buf *bytes = &importer->bytes;
    int more = importer->source ? blob_source_read(importer->source, bytes, err) : 0;

    if (more < 0 || export_reader_feed(importer->reader, buf_str(bytes), bytes->len, err) < 0)
        return -1;
    buf_free(bytes);
    importer->all_read = !more;
    return more ? 0 : export_reader_end(importer->reader, err);
}

static void on_read(void *arg, const struct error *err)
{
    struct importer *importer = arg;

    if (!goes_on(importer, err))
        return;
    if (importer->all_read)
        store_read(importer->store, importer->project, admit, on_admitted, importer);
    else
        offload_run(importer->pool, importer->project, read_piece, on_read, importer);
}

static int find_file(struct db *db, void *arg, struct error *err)
{
    struct importer *importer = arg;
    struct blob blob;

    if (files_get(db, importer->project, importer->file, &blob, err) < 0)
        return -1;
    importer->source = blob_source_new(importer->blobs, &blob);
    return 0;
}

struct importer *import_start(const struct import_order *order, import_done *done, void *arg)
{
    struct importer *importer = xalloc(sizeof(*importer));

    *importer = (struct importer){.store = order->store,
                                  .pool = blobs_pool(order->blobs),
                                  .blobs = order->blobs,
                                  .key = order->key,
                                  .author = xstrdup(order->author),
                                  .project = xstrdup(order->project),
                                  .reader = export_reader_new(order->blobs),
                                  .done = done,
                                  .arg = arg};
    export_reader_on_turn(importer->reader, take_turn, importer);
    if (order->bytes) {
        importer->bytes = *order->bytes;
        *order->bytes = (struct buf){0};
        on_read(importer, NULL);
    } else {
        importer->file = xstrdup(order->file);
        store_lookup(importer->store, importer->project, find_file, on_read, importer);
    }
    return importer;
}

void import_cancel(struct importer *importer)
{
    importer->done = NULL;
}
