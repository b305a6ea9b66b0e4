#include "server/archive/migration.h"

#include "storage/blobs/pieces.h"
#include "storage/transfer/files.h"
#include "storage/transfer/source.h"
#include "storage/transfer/table.h"
#include "storage/transfer/target.h"

#include <string.h>

struct move {
    struct migration *migration;
    struct directory source, target;
    struct files_transfer files;
    int64_t file_count;
    const char *stage;
    int64_t done, total;
};

static void advance(void *arg, int64_t count)
{
    struct move *move = arg;

    move->done += count;
    move->migration->progress(move->migration->arg, move->stage, move->done, move->total);
}

static void begin_stage(struct move *move, const char *stage, int64_t total)
{
    move->stage = stage;
    move->done = 0;
    move->total = total;
    advance(move, 0);
}

static int upgrade(struct move *move, struct error *err)
{
    int is_behind = source_is_behind(&move->source, err);

    if (is_behind <= 0)
        return is_behind;
    begin_stage(move, "Upgrading a scratch copy", 0);
    return source_upgrade(&move->source, move->migration->scratch, err);
}

static int move_tables(struct move *move, struct error *err)
{
    struct migration *migration = move->migration;
    const struct table_transfer tables = {move->source.db, move->target.db, advance, move};

    migration->rows = tables_count(&tables, err);
    if (migration->rows < 0)
        return -1;
    begin_stage(move, "Copying rows", migration->rows);
    if (tables_copy(&tables, err) < 0)
        return -1;
    begin_stage(move, "Verifying rows", migration->rows);
    migration->unfit_texts = tables_verify(&tables, err);
    return migration->unfit_texts < 0 ? -1 : 0;
}

static int count_file(void *arg, const char *digest, enum blob_need need, struct error *err)
{
    ((struct move *)arg)->file_count++;
    return 0;
}

static int copy_file(void *arg, const char *digest, struct error *err)
{
    struct move *move = arg;
    int state = files_copy(&move->files, digest, err);

    advance(move, 1);
    /* The target's failure must not pass for the directory's damage. */
    if (state < 0 && strcmp(err->code, "storage_error") == 0)
        err->code = "internal_error";
    return state;
}

static int verify_file(void *arg, const char *digest, struct error *err)
{
    struct move *move = arg;
    int state = blob_pieces_verify(move->target.db, digest, err);

    advance(move, 1);
    return state;
}

static int check_runs(struct move *move, const struct directory *directory,
                      struct damage_report *report, struct error *err)
{
    report->advance = advance;
    report->arg = move;
    return damage_check_runs(directory, report, err);
}

static int move_files(struct move *move, struct damage_report *report, struct error *err)
{
    move->files = (struct files_transfer){&move->source, move->target.db};
    if (snapshot_each_blob(move->source.db, count_file, move, err) < 0)
        return -1;
    begin_stage(move, "Copying files", move->file_count);
    if (damage_check_files(&move->source, copy_file, move, report, err) < 0)
        return -1;
    return files_commit(&move->files, err);
}

struct comparison {
    const struct map *before;
    const char *fresh; /* A name that is not there. */
};

static void note_if_fresh(void *arg, const char *name, void *value)
{
    struct comparison *comparison = arg;

    if (!map_get(comparison->before, name))
        comparison->fresh = name;
}

static int require_no_fresh(const struct map *before, const struct map *after, struct error *err)
{
    struct comparison comparison = {before};

    map_each(after, note_if_fresh, &comparison);
    return comparison.fresh ? directory_fault(err,
                                              "%s is damaged in the database, and not in the "
                                              "directory",
                                              comparison.fresh)
                            : 0;
}

static void ignore_problem(const char *run, const char *problem)
{
}

/* As `reprise check` would, and so by the code that servers will read it with. */
static int verify_target(struct move *move, const struct damage_report *before, struct error *err)
{
    scoped_damage_report struct damage_report after = {ignore_problem};

    begin_stage(move, "Verifying files", move->file_count);
    if (snapshot_begin(&move->target, err) < 0 ||
        damage_check_files(&move->target, verify_file, move, &after, err) < 0)
        return -1;
    begin_stage(move, "Verifying journals and seals", before->runs);
    if (check_runs(move, &move->target, &after, err) < 0)
        return -1;
    snapshot_end(&move->target);
    if (require_no_fresh(&before->bad_files, &after.bad_files, err) < 0 ||
        require_no_fresh(&before->hurt, &after.hurt, err) < 0)
        return -1;
    if (after.runs < before->runs || after.files < before->files ||
        after.problems > before->problems)
        return directory_fault(err, "the database has less than the directory, or more damage");
    return 0;
}

static int run(struct move *move, struct damage_report *report, struct error *err)
{
    struct migration *migration = move->migration;
    char fingerprint[DIGEST_SIZE];

    begin_stage(move, "Reading the directory", 0);
    if (source_open(&move->source, migration->directory, migration->waivers, fingerprint, err) <
            0 ||
        (directory_connect(&move->target, migration->url, err) < 0 && err->kind != ERR_NOT_FOUND))
        return -1;
    int state = target_begin(move->target.db, &move->source, fingerprint, migration->secrets, err);
    migration->has_begun = state >= 0;
    migration->was_finished = state == TARGET_FINISHED;
    if (state < 0 || state == TARGET_FINISHED)
        return state < 0 ? -1 : 0;
    if (state == TARGET_BEGUN)
        begin_stage(move, "Going on where an earlier try stopped", 0);
    if (upgrade(move, err) < 0 || move_tables(move, err) < 0 || move_files(move, report, err) < 0)
        return -1;
    begin_stage(move, "Checking the directory's runs", 0);
    if (check_runs(move, &move->source, report, err) < 0 || verify_target(move, report, err) < 0)
        return -1;
    return target_finish(move->target.db, err);
}

int migration_run(struct migration *migration, struct damage_report *report, struct error *err)
{
    struct move move = {migration};
    int status = run(&move, report, err);

    report->advance = NULL;
    directory_close(&move.target);
    directory_close(&move.source);
    return status;
}
