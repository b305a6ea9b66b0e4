/*
 * Which credentials a run has, in memory and on disk. They belong to its line: the run at the top
 * of a sub-agent's parents. So a renewal by any of them serves them all.
 */
#include "server/runner/internal.h"

#include "base/log.h"
#include "base/mem.h"
#include "storage/credentials/key.h"
#include "storage/credentials/rows.h"

#include <string.h>

/* How long a batch may take to reach a retry, before the retention of its credentials begins. */
#define BATCH_MS ((int64_t)24 * 3600 * 1000)

static int64_t unix_ms(const struct runner *runner)
{
    return runner->env.clock->unix_ms(runner->env.arg);
}

/* Those of runs that had ended by then are erased, or are about to be. */
static int64_t horizon(const struct runner *runner)
{
    return unix_ms(runner) - runner->parts.credentials.retention_ms;
}

static int load_row(struct db *db, const struct runner *runner, const char *run, const char *row,
                    struct credentials **set, struct error *err)
{
    scoped_buf struct buf stored = {0};

    if (credentials_find(db, run, row, horizon(runner), &stored, err) < 0)
        return -1;
    if (!stored.len)
        return 0;
    *set = credentials_decrypt(&stored, credential_key_text(runner->parts.credentials.key), row);
    if (!*set)
        log_warn(run, "its credentials are lost: they were stored under another key");
    return 0;
}

static int load(struct db *db, const struct runner *runner, const struct record *record,
                struct credentials **set, struct error *err)
{
    char line[ID_SIZE];

    record_line(record, line);
    return load_row(db, runner, record->id, line, set, err);
}

/* A row for each key, so that one's batch cannot take the place of what another supplied. */
static char *row_for_retry(const char *source, const char *author)
{
    return xprintf("retry of %s by %s", source, author);
}

int runner_set_aside_credentials(struct db *db, const struct runner *runner, const char *source,
                                 const char *author, const struct credentials *set,
                                 struct error *err)
{
    struct credential_key *key = runner->parts.credentials.key;
    scoped_free char *row = row_for_retry(source, author);
    scoped_buf struct buf text = {0};

    credentials_encrypt(set, credential_key_text(key), row, &text);
    return credential_key_save(key, err) < 0
               ? -1
               : credentials_set_aside(db, row, text.data, unix_ms(runner) + BATCH_MS, err);
}

int runner_read_credentials(struct db *db, const struct runner *runner, const char *run,
                            struct credentials **set, struct error *err)
{
    return load_row(db, runner, run, run, set, err);
}

struct masking runner_masking(const struct runner *runner, const char *project, const char *author)
{
    const char *key = credential_key_text(runner->parts.credentials.key);
    scoped_free char *owner = xprintf("masks\n%s\n%s\n", project, author);
    struct masking masking = {0};

    sha256_hex2(owner, strlen(owner), key, strlen(key), masking.salt);
    return masking;
}

int custody_read(struct db *db, struct loaded_run *run, struct error *err)
{
    return record_ended(run->record)
               ? 0
               : load(db, run->runner, run->record, &run->job.credentials, err);
}

/* The source's checkpoints may hold what its masks stand for, for longer than its credentials do.
 */
static int check_heir(const struct creation *creation, const struct record *source,
                      struct error *err)
{
    struct json settings = json_get(source->variables, "_e2b");
    bool is_own = json_is(json_get(source->created, "author"), creation->author) &&
                  !json_present(source->replay);

    if (!settings.text || is_own || creation->make == origin_replay)
        return 0;
    bool has_masks = masks_are_in(settings);
    for (int i = 0; i < source->step_count; i++)
        has_masks |= masks_are_in(source->steps[i]->code);
    return has_masks ? error_set(err, ERR_FORBIDDEN, "forbidden",
                                 "this run is a sandbox that was given envs, so only the key that "
                                 "made it may fork, retry or follow it up")
                     : 0;
}

int custody_derive(struct db *db, struct loaded_run *run, const struct record *source,
                   struct error *err)
{
    const struct creation *creation = run->creation;
    scoped_credentials struct credentials *given = NULL, *earlier = NULL, *aside = NULL;
    scoped_free char *row =
        creation->make == origin_retry ? row_for_retry(source->id, creation->author) : NULL;

    if ((source && check_heir(creation, source, err) < 0) ||
        credentials_read(json_of(&creation->body), creation->author, &given, err) < 0 ||
        credentials_add_masks(&given, NULL, json_of(&creation->masks), creation->author, err) < 0 ||
        (source && load(db, run->runner, source, &earlier, err) < 0) ||
        (row && load_row(db, run->runner, source->id, row, &aside, err) < 0))
        return -1;
    scoped_credentials struct credentials *all = credentials_renew(aside, earlier);
    scoped_credentials struct credentials *own = credentials_inherit(all, creation->author);
    run->job.credentials = credentials_renew(given, own);
    return 0;
}

const struct credentials *custody_of(const struct loaded_run *run)
{
    return run->family ? map_get(&run->family->credentials, run->custody.line) : NULL;
}

/* Takes `set`. */
static void replace(struct loaded_run *run, struct credentials *set)
{
    struct map *lines = &run->family->credentials;

    credentials_free(map_get(lines, run->custody.line));
    if (set)
        map_put(lines, run->custody.line, set);
    else
        map_remove(lines, run->custody.line);
}

void custody_open(struct loaded_run *run)
{
    scoped_credentials struct credentials *read = run->job.credentials;

    run->job.credentials = NULL;
    record_line(run->record, run->custody.line);
    run->custody.unstored = read && run->creation;
    /* What the family has in memory is never older than what was read. */
    if (!custody_of(run))
        replace(run, credentials_hold(read));
}

int custody_check_decision(struct input *input, struct error *err)
{
    struct json body = json_of(&input->data);
    scoped_credentials struct credentials *held = input->credentials;
    const char *author = buf_str(&input->text);

    input->credentials = NULL;
    if (credentials_read(body, author, &input->credentials, err) < 0)
        return -1;
    if (json_present(json_get(body, "code")) &&
        credentials_add_masks(&input->credentials, held, json_of(&input->masks), author, err) < 0)
        return -1;
    scoped_credentials struct credentials *renewed = credentials_join(input->credentials, held);
    if (json_present(json_get(body, "code")) && credentials_are_anothers(renewed, author))
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "this run has credentials that another key supplied, so this key may "
                         "give it code only together with credentials of its own");
    return 0;
}

void custody_renew(struct loaded_run *run, const struct credentials *given)
{
    if (!given || !run->family)
        return;
    replace(run, credentials_renew(given, custody_of(run)));
    run->custody.unstored = true;
}

void custody_begin_commit(struct loaded_run *run)
{
    if (run->custody.unstored)
        run->custody.storing = credentials_hold(custody_of(run));
    run->custody.unstored = false;
}

int custody_store(struct db *db, const struct loaded_run *run, struct error *err)
{
    const struct runner *runner = run->runner;
    struct credential_key *key = runner->parts.credentials.key;
    scoped_buf struct buf text = {0};

    if (run->custody.storing && run->creation && run->creation->make == origin_retry) {
        scoped_free char *row = row_for_retry(run->creation->source, run->creation->author);
        if (credentials_remove(db, row, err) < 0)
            return -1;
    }
    if (run->custody.storing) {
        credentials_encrypt(run->custody.storing, credential_key_text(key), run->custody.line,
                            &text);
        if (credential_key_save(key, err) < 0 ||
            credentials_store(db, run->custody.line, text.data, unix_ms(runner), err) < 0)
            return -1;
    }
    return run->commit.status >= RUN_SUCCEEDED
               ? credentials_note_end(db, run->id, unix_ms(runner), err)
               : 0;
}

void custody_end_commit(struct loaded_run *run, bool stored)
{
    run->custody.unstored |= run->custody.storing && !stored;
    credentials_free(run->custody.storing);
    run->custody.storing = NULL;
    if (stored && run->commit.status >= RUN_SUCCEEDED && run->family &&
        !json_present(run->record->parent))
        replace(run, NULL);
}

static void release(void *arg, const char *line, void *set)
{
    credentials_free(set);
}

void custody_close_family(struct family *family)
{
    map_each(&family->credentials, release, NULL);
    map_free(&family->credentials);
}

static int erase(struct db *db, void *runner, struct error *err)
{
    return credentials_erase(db, horizon(runner), err);
}

static void on_erased(void *arg, const struct error *err)
{
    struct runner *runner = arg;

    runner->jobs--;
    runner->erasing_credentials = false;
    if (err)
        log_failure(err, NULL, "cannot erase credentials: %s", err->message);
}

void custody_erase_expired(struct runner *runner)
{
    if (runner->erasing_credentials)
        return;
    runner->jobs++;
    runner->erasing_credentials = true;
    runner->env.store->write_urgent(runner->env.arg, erase, on_erased, runner);
}
