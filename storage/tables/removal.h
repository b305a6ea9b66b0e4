/* Deleting families of runs, and knowing which blobs are still named. */
#pragma once

#include "base/json/json.h"
#include "storage/tables/runs.h"

/* Notes the blobs that an event names. Whatever stores an event calls this with it. */
int removal_note_blobs(struct db *db, const char *run, const char *type, struct json data,
                       struct error *err);

struct removal {
    const char *family;
    bool only_alone;   /* Fail with `has_family` if it has several members. */
    int64_t before_ms; /* Unless 0, fail with `family_busy` if a member ended or came since. */
};

/* Fails with `family_busy` if a member of the family has not ended. */
int removal_require_ended(struct db *db, const char *family, struct error *err);
/* Fails with `journal_too_new` if a newer version wrote one of them, and may keep more of it than
 * this one would delete. Reads all their events. */
int removal_require_known(struct db *db, const char *family, struct error *err);
/* Deletes every row of every member, and visits their ids. Fails with `family_busy` if one is
 * unfinished, and with `not_found` if there is none. */
int removal_delete(struct db *db, const struct removal *removal, run_id_visitor *visit, void *arg,
                   struct error *err);
/* Looks at a batch of the families after `cursor`, and moves it on. Visits those whose members all
 * ended, and came to this server, before `before_ms`. Returns 0 if none was left to look at. */
int removal_find_expired(struct db *db, int64_t before_ms, char cursor[ID_SIZE],
                         run_id_visitor *visit, void *arg, struct error *err);

enum blob_use {
    BLOB_STRAY,    /* The database knows nothing of it. */
    BLOB_RELEASED, /* What named it was deleted. */
    BLOB_UPLOADED, /* No run names it, but a new one may. */
    BLOB_NAMED,
};

/* Returns an `enum blob_use`, or -1. */
int removal_blob_use(struct db *db, const char *digest, struct error *err);
/* From now on no new run can name the blob by its digest. */
int removal_forget_upload(struct db *db, const char *digest, struct error *err);
/* Once a released blob has been removed. */
int removal_forget_release(struct db *db, const char *digest, struct error *err);
