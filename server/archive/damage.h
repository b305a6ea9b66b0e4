/* Finding all that is wrong with a data directory or a shared store, with no server. Blocks. */
#pragma once

#include "base/map.h"
#include "storage/directory/identity.h"
#include "storage/directory/snapshot.h"
#include "storage/shared_keys.h"

/* Zeroed but for `tell`, and damage_report_free() whatever the outcome. */
struct damage_report {
    /* Each problem, as it is found. `run` is the run that it hurts, or NULL. */
    void (*tell)(const char *run, const char *problem);
    void (*advance)(void *arg, int64_t runs); /* After each run that is checked; may be NULL. */
    void *arg;
    int64_t runs, unfinished, files;
    int64_t problems;
    int64_t hurt_runs;
    int64_t too_new; /* Runs of a newer version, whose chains and seals hold. No problem either. */
    int64_t absent_spares;         /* Missing files that no run needs. These are no problem. */
    char fingerprint[DIGEST_SIZE]; /* Of the problems; "" if there is none. */
    struct map bad_files;          /* What is wrong with each. */
    struct map hurt;               /* The ids of those runs. */
};

#define scoped_damage_report __attribute__((cleanup(damage_report_free)))
void damage_report_free(struct damage_report *report);

/* Damage is a finding: these fail only if the machine does. */

/* Whether the parts belong together. Call outside a snapshot. */
int damage_check_identity(const struct directory *directory, struct identity_waivers waivers,
                          struct damage_report *report, struct error *err);
/* In place of that for a shared store: whether the secrets open the keys that it records. */
int damage_check_shared_keys(const struct directory *directory, const struct key_secrets *secrets,
                             struct damage_report *report, struct error *err);

/* Checks one blob, and may copy or mend it. Returns its `enum blob_state`, or -1. */
typedef int blob_examiner(void *arg, const char *digest, struct error *err);
/* Every blob that the database names. */
int damage_check_files(const struct directory *directory, blob_examiner *examine, void *arg,
                       struct damage_report *report, struct error *err);
/* After that: the database's pages, and every run. */
int damage_check_runs(const struct directory *directory, struct damage_report *report,
                      struct error *err);
