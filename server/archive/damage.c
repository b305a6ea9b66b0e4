#include "server/archive/damage.h"

#include "server/archive/verify.h"
#include "storage/blobs/pieces.h"
#include "storage/directory/blob_files.h"
#include "storage/directory/signing_key.h"

#include <inttypes.h>
#include <string.h>

#define MISSING "is missing"
#define CHANGED "does not match its digest"

struct survey {
    const struct directory *directory;
    struct damage_report *report;
    blob_examiner *examine;
    void *arg;
    struct verify_terms terms;
};

void damage_report_free(struct damage_report *report)
{
    map_free(&report->bad_files);
    map_free(&report->hurt);
}

static void note(struct damage_report *report, const char *run, const char *problem)
{
    scoped_free char *chain = xprintf("%s\n%s\n%s", report->fingerprint, run ? run : "", problem);

    sha256_hex(chain, strlen(chain), report->fingerprint);
    report->problems++;
    report->hurt_runs += run != NULL;
    if (run)
        map_put(&report->hurt, run, report);
    report->tell(run, problem);
}

/* A file that cannot be read is damage. A lack of room or memory is not; nor is a PostgreSQL that
 * is away, or that fails a statement, which ends the snapshot. */
static int note_failure(const struct directory *directory, struct damage_report *report,
                        const char *run, const struct error *err)
{
    if (err->kind == ERR_UNAVAILABLE ||
        (error_is_ours(err) && (!*directory->path || strcmp(err->code, "storage_error") != 0)))
        return -1;
    note(report, run, err->message);
    return 0;
}

int damage_check_identity(const struct directory *directory, struct identity_waivers waivers,
                          struct damage_report *report, struct error *err)
{
    return identity_check(directory, waivers, err) < 0 ? note_failure(directory, report, NULL, err)
                                                       : 0;
}

int damage_check_shared_keys(const struct directory *directory, const struct key_secrets *secrets,
                             struct damage_report *report, struct error *err)
{
    if (shared_keys_check(directory->db, secrets, err) == 0)
        return 0;
    return note_failure(directory, report, NULL, err);
}

static int check_file(void *arg, const char *digest, enum blob_need need, struct error *err)
{
    const struct survey *survey = arg;
    struct damage_report *report = survey->report;
    int state = survey->examine(survey->arg, digest, err);

    report->files += state == BLOB_SOUND;
    if (state < 0 || state == BLOB_SOUND)
        return state;
    if (state == BLOB_MISSING && need == NEEDED_BY_NOBODY) {
        report->absent_spares++;
        return 0;
    }
    char *fault = state == BLOB_MISSING ? MISSING : CHANGED;
    scoped_free char *problem = xprintf(
        "the file %s%.80s %s%s", *survey->directory->path ? BLOBS_FOLDER "/" : "", digest, fault,
        need == NEEDED_BY_RUN      ? ""
        : need == NEEDED_BY_UPLOAD ? "; it is an upload that no run has used"
                                   : "; no run needs it, so you may delete it");
    map_put(&report->bad_files, digest, fault);
    note(report, NULL, problem);
    return 0;
}

int damage_check_files(const struct directory *directory, blob_examiner *examine, void *arg,
                       struct damage_report *report, struct error *err)
{
    struct survey survey = {directory, report, examine, arg};

    if (snapshot_each_blob(directory->db, check_file, &survey, err) < 0)
        return note_failure(directory, report, NULL, err);
    return 0;
}

/* The journal is asked, and not the index by which the files were read. */
static int find_bad_file(const struct survey *survey, struct verification *found, struct error *err)
{
    const struct directory *directory = survey->directory;

    for (size_t i = 0; i < found->blobs.count && !found->problem.code; i++) {
        const struct run_blob *item = found->blobs.items[i];
        const char *fault = map_get(&survey->report->bad_files, item->blob.digest);
        int64_t size = *directory->path ? blob_file_size(directory->path, item->blob.digest)
                                        : blob_pieces_size(directory->db, item->blob.digest, err);
        if (!*directory->path && size == -1)
            return -1;
        if (!fault && size != item->blob.size)
            fault = size < 0 ? MISSING : CHANGED;
        if (fault)
            error_set(&found->problem, ERR_CONFLICT, "blob_damaged",
                      "event %" PRId64 " of %s: the file %s %s", item->seq, item->run,
                      item->blob.digest, fault);
    }
    return 0;
}

static int check_run(void *arg, const char *run, bool has_ended, struct error *err)
{
    const struct survey *survey = arg;
    struct damage_report *report = survey->report;
    struct verification found = {0};
    int status = verify_journal(survey->directory->db, run, &survey->terms, &found, err);

    report->runs++;
    report->unfinished += !has_ended;
    if (report->advance)
        report->advance(report->arg, 1);
    if (status < 0 && error_is_too_new(err)) {
        report->too_new++;
        status = 0;
    } else if (status < 0 || find_bad_file(survey, &found, err) < 0) {
        status = note_failure(survey->directory, report, run, err);
    } else if (found.problem.code) {
        note(report, run, found.problem.message);
    }
    verification_free(&found);
    return status;
}

int damage_check_runs(const struct directory *directory, struct damage_report *report,
                      struct error *err)
{
    struct db *db = directory->db;
    char public_key[DIGEST_SIZE];

    if (snapshot_check(db, err) < 0 && note_failure(directory, report, NULL, err) < 0)
        return -1;
    int indexed = snapshot_is_indexed(db, err);
    struct survey survey = {directory, report, .terms = {public_key, .skips_indexes = !indexed}};
    if (indexed < 0 || signing_key_expected(directory, public_key, err) < 0 ||
        snapshot_each_run(db, check_run, &survey, err) < 0)
        return note_failure(directory, report, NULL, err);
    return 0;
}
