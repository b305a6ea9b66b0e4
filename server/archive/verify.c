#include "server/archive/verify.h"

#include "base/json/write.h"
#include "server/journal/seal.h"
#include "server/journal/turns.h"
#include "server/views/render.h"
#include "storage/index/outlines.h"
#include "storage/index/steps.h"
#include "storage/tables/ledger.h"
#include "storage/tables/runs.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define damage(found, ...) \
    error_set(&(found)->problem, ERR_CONFLICT, "journal_damaged", __VA_ARGS__)

struct check {
    struct db *db;
    struct record *record;
    struct verification *found;
    const struct verify_terms *terms;
    bool outlines_differ;
    int64_t too_new; /* The first event that this version cannot read, or 0. */
};

struct verifier {
    struct blobs *blobs;
    char *run, *public_key;
    struct verification found;
    struct blob_source *source;
    size_t blobs_checked;
};

void verification_free(struct verification *found)
{
    free(found->seals);
    run_blobs_free(&found->blobs);
    *found = (struct verification){0};
}

void verification_next_turn(struct verification *found)
{
    free(found->seals);
    *found = (struct verification){.problem = found->problem, .blobs = found->blobs};
}

void verification_write(struct buf *out, const struct verification *found)
{
    json_open(out, NULL, '{');
    json_put_bool(out, "valid", !found->problem.code);
    json_put_int(out, "events", found->events);
    json_put_str(out, "head", *found->head ? found->head : NULL);
    json_put_bool(out, "sealed", found->sealed);
    json_open(out, "signers", '[');
    for (size_t i = 0; i < found->seal_count; i++)
        json_put_str(out, NULL, found->seals[i].public_key);
    json_close(out, ']');
    if (found->first_bad_event)
        json_put_int(out, "first_bad_event", found->first_bad_event);
    else
        json_put_null(out, "first_bad_event");
    json_put_str(out, "problem", found->problem.code ? found->problem.message : NULL);
    json_close(out, '}');
}

/* All that can be checked of an event that cannot be read. */
static int follow_chain(const struct verification *found, const struct stored_event *event,
                        struct error *err)
{
    char hash[DIGEST_SIZE];

    if (event->seq != found->events + 1)
        return event_damaged(event->run, found->events + 1, "is missing", err);
    if (strcmp(event_hash(found->head, event, hash), event->hash) != 0)
        return event_damaged(event->run, event->seq, EVENT_CHANGED, err);
    return 0;
}

static int restore(struct check *check, const struct stored_event *event, struct error *err)
{
    struct record *record = check->record;

    if (check->too_new)
        return follow_chain(check->found, event, err);
    if (record_restore(record, event, err) < 0) {
        check->too_new = error_is_too_new(err) ? event->seq : 0;
        return check->too_new ? 0 : -1;
    }
    return run_blobs_add(&check->found->blobs, event, err);
}

static int check_event(void *arg, const struct stored_event *event, struct error *err)
{
    struct check *check = arg;
    struct verification *found = check->found;
    struct error problem;

    if (restore(check, event, &problem) < 0) {
        found->problem = problem;
        found->first_bad_event = found->events + 1;
        return 1;
    }
    int agree =
        check->terms->skips_indexes || check->too_new ? 1 : outlines_agree(check->db, event, err);
    check->outlines_differ |= agree == 0;
    found->events++;
    snprintf(found->head, sizeof(found->head), "%s", event->hash);
    return agree < 0 ? -1 : 0;
}

static int check_seals(struct db *db, const struct check *check, const char *public_key,
                       struct error *err)
{
    struct verification *found = check->found;
    const char *run = check->record->id;
    bool has_ours = false;
    size_t stored = 0;

    if (journal_read_seals(db, run, &found->seals, &stored, err) < 0)
        return -1;
    for (size_t i = 0; i < stored; i++) {
        bool ours = strcmp(found->seals[i].public_key, public_key) == 0;
        has_ours |= ours;
        if (!seal_valid(&found->seals[i], run, found->head))
            continue;
        found->sealed |= ours;
        found->seals[found->seal_count++] = found->seals[i];
    }
    if (!found->events || (stored && !check->too_new && !record_ended(check->record))) {
        found->first_bad_event = found->events + 1;
        damage(found, "event %" PRId64 " of %s is missing: the journal was cut short",
               found->first_bad_event, run);
    } else if (has_ours && !found->sealed) {
        damage(found, "the seal of %s does not sign its last event, so the journal was rewritten",
               run);
    } else if (record_ended(check->record) && !found->sealed) {
        damage(found, "%s has ended, but has no seal by this server's key", run);
    } else if (found->seal_count < stored) {
        damage(found, "another server's seal of %s does not sign its last event", run);
    }
    return 0;
}

/* The name of a member of the row's part that is not as the journal has it, or NULL. The row may
 * lack members that a later version than its writer's shows. The caller frees it. */
static char *disagreement(struct json part, struct json wanted, struct json other_part)
{
    json_each_member (key, value, part) {
        char *name = json_strdup(key);
        struct json right = json_get(wanted, name);
        if (right.text ? !json_same(value, right) : json_get(other_part, name).text != NULL)
            return name;
        free(name);
    }
    return NULL;
}

static char *row_disagreement(const struct run_row *row, const struct record *record)
{
    scoped_buf struct buf head = {0}, state = {0};

    if (strcmp(row->status, run_status_names[record->status]) != 0 ||
        !json_get(row->state, "status").text)
        return xstrdup("status");
    if (strcmp(row->family, record->family) != 0)
        return xstrdup("family");
    if (!json_get(row->state, "answer").text)
        return xstrdup("answer");
    if (!json_get(row->head, "task").text)
        return xstrdup("task");
    render_head(&head, record);
    render_state(&state, record);
    char *name = disagreement(row->head, json_of(&head), json_of(&state));
    return name ? name : disagreement(row->state, json_of(&state), json_of(&head));
}

static int check_row(void *arg, const struct run_row *row, struct error *err)
{
    const struct check *check = arg;
    scoped_free char *name = row_disagreement(row, check->record);

    if (name)
        damage(check->found, "the index and the journal of %s disagree on its %s",
               check->record->id, name);
    return 0;
}

static int check_steps(const struct check *check, struct error *err)
{
    const char *run = check->record->id;
    struct step_rows *rows = step_rows_new(check->record, 0);
    int agree = step_rows_agree(check->db, run, rows, err);

    step_rows_free(rows);
    if (agree == 0 || check->outlines_differ)
        damage(check->found, "the index and the journal of %s disagree on its %s", run,
               agree ? "large events" : "steps or calls");
    return agree < 0 ? -1 : 0;
}

/* A write that was taken out of the ledger would be sent again. */
static int check_ledger(const struct check *check, struct error *err)
{
    struct ledger_rows *rows = ledger_rows_new(check->record, 0);
    int agree = ledger_rows_agree(check->db, rows, err);

    ledger_rows_free(rows);
    if (agree == 0 && !check->found->problem.code)
        damage(check->found, "a write of %s was changed in the ledger, or taken out of it",
               check->record->id);
    return agree < 0 ? -1 : 0;
}

static int check_index(struct db *db, struct check *check, struct error *err)
{
    const char *run = check->record->id;

    if (runs_get(db, NULL, run, check_row, check, err) == 0)
        return check->found->problem.code    ? 0
               : check_steps(check, err) < 0 ? -1
                                             : check_ledger(check, err);
    if (err->kind != ERR_NOT_FOUND && strcmp(err->code, "journal_damaged") != 0)
        return -1;
    damage(check->found, "the index's row for %s is missing or damaged", run);
    return 0;
}

/* Fills `record`, which is new. */
static int verify_turn(struct db *db, struct record *record, const struct verify_terms *terms,
                       struct verification *found, struct error *err)
{
    struct check check = {db, record, found, terms};
    struct run_brief brief;

    record->lean = true;
    if (journal_read(db, record->id, 0, check_event, &check, err) < 0)
        return -1;
    if (found->problem.code)
        return 0;
    if ((!found->events && runs_brief(db, record->id, &brief, err) < 0) ||
        check_seals(db, &check, terms->public_key, err) < 0)
        return -1;
    if (check.too_new && !found->problem.code)
        return format_too_new(record->id, check.too_new, err);
    return found->problem.code || terms->skips_indexes ? 0 : check_index(db, &check, err);
}

static int find_damage(struct verification *found, const struct error *err)
{
    if (error_is_ours(err))
        return -1;
    found->problem = *err;
    return 0;
}

int verify_journal(struct db *db, const char *run, const struct verify_terms *terms,
                   struct verification *found, struct error *err)
{
    scoped_free struct turn_name *turns = NULL;
    scoped_record struct record *record = NULL;
    int count;

    if (journal_list_turns(db, run, &turns, &count, err) < 0)
        return find_damage(found, err);
    for (const struct turn_name *turn = turns + count - 1; !found->problem.code; turn--) {
        record = turn_after(record, turn->run, err);
        if (!record)
            return find_damage(found, err);
        int status = verify_turn(db, record, terms, found, err);
        if (status < 0 || turn == turns)
            return status;
        if (found->problem.code)
            turn_damaged(run, &found->problem);
        else
            turn_check_head(run, turn->run, found->head, turn->head, &found->problem);
        verification_next_turn(found);
    }
    return 0;
}

struct verifier *verifier_new(struct blobs *blobs, const char *run, const char *public_key)
{
    return xnew(struct verifier, blobs, xstrdup(run), xstrdup(public_key));
}

void verifier_free(void *arg)
{
    struct verifier *verifier = arg;

    blob_source_free(verifier->source);
    verification_free(&verifier->found);
    free(verifier->public_key);
    free(verifier->run);
    free(verifier);
}

static int check_blob_piece(struct db *db, struct verifier *verifier, struct error *err)
{
    struct verification *found = &verifier->found;
    const struct run_blob *item = found->blobs.items[verifier->blobs_checked];
    scoped_buf struct buf piece = {0};
    struct error gone;

    if (!verifier->source)
        verifier->source = blob_source_new(verifier->blobs, &item->blob);
    int more = blob_source_read(verifier->source, &piece, err);
    if (more == 0) {
        blob_source_free(verifier->source);
        verifier->source = NULL;
        verifier->blobs_checked++;
    }
    if (more >= 0 || strcmp(err->code, "blob_damaged") != 0)
        return more;
    /* The journal was read at an earlier moment. If the run has gone since, so have its files. */
    if (runs_brief(db, verifier->run, &(struct run_brief){0}, &gone) < 0) {
        *err = gone;
        return -1;
    }
    found->first_bad_event = strcmp(item->run, verifier->run) == 0 ? item->seq : 0;
    damage(found, "event %" PRId64 " of %s: %s", item->seq, item->run, err->message);
    return 0;
}

int verifier_read(struct db *db, void *arg, struct buf *out, struct error *err)
{
    struct verifier *verifier = arg;
    struct verification *found = &verifier->found;
    const struct verify_terms terms = {verifier->public_key};

    if ((found->events ? check_blob_piece(db, verifier, err)
                       : verify_journal(db, verifier->run, &terms, found, err)) < 0)
        return -1;
    if (!found->problem.code && verifier->blobs_checked < found->blobs.count)
        return 1;
    verification_write(out, found);
    buf_putc(out, '\n');
    return 0;
}
