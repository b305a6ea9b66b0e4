/*
 * The files that steps left in /outputs. The journal lists them, and an artifact's id says where,
 * so only promotions are stored apart. Call these in a store job. For a
 * run's list, see view_artifacts().
 */
#pragma once

#include "server/journal/files/manifest.h"
#include "server/journal/record.h"
#include "storage/tables/promotions.h"

struct artifact {
    char id[ID_SIZE];
    char run[ID_SIZE];
    int step;
    char path[MANIFEST_MAX_PATH + 1];
    struct blob blob;
    struct promotion promotion;
};

/* Fails with `not_found`. */
int artifact_find(struct db *db, const char *id, struct artifact *artifact, struct error *err);
/* For a store_write() job: promotes what artifact_find() gave, unless it has been promoted, and
 * updates `promotion`. */
int artifact_promote(struct db *db, struct artifact *artifact, const char *author,
                     struct error *err);

/* Returns 0 to go on, 1 to stop, or -1 to fail. */
typedef int artifact_visitor(void *arg, const struct artifact *artifact, struct error *err);

/* Visits a step's artifacts in order, and returns what the last visit did. */
int artifacts_of_step(struct db *db, const char *run, const struct step *step,
                      artifact_visitor *visit, void *arg, struct error *err);

/* Gives the run that an artifact's id belongs to. False if the id has another form. */
bool artifact_id_run(const char *id, char run[ID_SIZE]);
/* Fails with `not_found` unless the run that the id stands under is in the project. */
int artifact_check_project(struct db *db, const char *project, const char *id, struct error *err);
