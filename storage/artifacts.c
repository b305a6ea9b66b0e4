#include "storage/artifacts.h"

#include "base/clock.h"
#include "storage/index/steps.h"
#include "storage/tables/runs.h"

#include <stdio.h>
#include <string.h>

/* An id is "art_", the digits of its run's id, then "_STEP_NUMBER". */
#define PREFIX_LEN 4
#define RUN_DIGITS 26
#define PLACE_AT (PREFIX_LEN + RUN_DIGITS)

bool artifact_id_run(const char *id, char run[ID_SIZE])
{
    size_t len = strlen(id);

    if (len <= PLACE_AT || len >= ID_SIZE || strncmp(id, "art_", PREFIX_LEN) != 0 ||
        id[PLACE_AT + strspn(id + PLACE_AT, "_0123456789")])
        return false;
    snprintf(run, ID_SIZE, "run_%.*s", RUN_DIGITS, id + PREFIX_LEN);
    return id_valid("run", run);
}

int artifacts_of_step(struct db *db, const char *run, const struct step *step,
                      artifact_visitor *visit, void *arg, struct error *err)
{
    unsigned short number = 0;

    json_each (entry, step->artifacts) {
        struct artifact artifact = {.step = step->number, .blob = manifest_blob(entry)};
        snprintf(artifact.id, ID_SIZE, "art_%.*s_%u_%hu", RUN_DIGITS, run + PREFIX_LEN,
                 (unsigned)step->number, ++number);
        snprintf(artifact.run, ID_SIZE, "%s", run);
        json_copy(json_get(entry, "path"), artifact.path, sizeof(artifact.path));
        if (promotions_get(db, artifact.run, artifact.id, &artifact.promotion, err) < 0)
            return -1;
        int status = visit(arg, &artifact, err);
        if (status != 0)
            return status;
    }
    return 0;
}

static int take_if_wanted(void *arg, const struct artifact *artifact, struct error *err)
{
    struct artifact *wanted = arg;

    if (strcmp(wanted->id, artifact->id) != 0)
        return 0;
    *wanted = *artifact;
    return 1;
}

static int not_found(const char *id, struct error *err)
{
    return error_set(err, ERR_NOT_FOUND, "not_found", "there is no artifact %.80s", id);
}

int artifact_check_project(struct db *db, const char *project, const char *id, struct error *err)
{
    char run[ID_SIZE];

    if (!artifact_id_run(id, run))
        return not_found(id, err);
    if (runs_check_project(db, project, run, err) < 0)
        return err->kind == ERR_NOT_FOUND ? not_found(id, err) : -1;
    return 0;
}

int artifact_find(struct db *db, const char *id, struct artifact *artifact, struct error *err)
{
    scoped_part struct run_part part = {0};
    struct run_size size;
    char run[ID_SIZE];

    if (!artifact_id_run(id, run))
        return not_found(id, err);
    if (steps_open(db, run, &size, err) < 0 ||
        steps_read(db, run, (int)strtol(id + PLACE_AT + 1, NULL, 10), &part, err) < 0)
        return err->kind == ERR_NOT_FOUND ? not_found(id, err) : -1;
    snprintf(artifact->id, ID_SIZE, "%s", id);
    int found = artifacts_of_step(db, run, &part.step, take_if_wanted, artifact, err);
    if (found == 0)
        return not_found(id, err);
    return found < 0 ? -1 : 0;
}

int artifact_promote(struct db *db, struct artifact *artifact, const char *author,
                     struct error *err)
{
    if (promotions_add(db, artifact->run, artifact->id, &artifact->blob, author, clock_unix_ms(),
                       err) < 0)
        return -1;
    return promotions_get(db, artifact->run, artifact->id, &artifact->promotion, err);
}
