/* The files that come in a call's arguments. */
#include "api/mcp/call.h"

#include "base/clock.h"
#include "storage/store.h"
#include "storage/tables/files.h"

struct storing {
    struct api *api;
    const struct mcp_plan *plan;
    offload_done *done;
    void *arg;
    struct blob_draft **drafts; /* Kept until their rows are stored, or a sweep could take them. */
    struct blob *blobs;
};

static void on_ended(void *arg, const struct error *err)
{
    struct storing *storing = arg;

    for (int i = 0; i < storing->plan->arguments->file_count; i++)
        blob_draft_free(storing->drafts[i]);
    storing->done(storing->arg, err);
    free(storing->drafts);
    free(storing->blobs);
    free(storing);
}

static int write_files(void *arg, struct error *err)
{
    struct storing *storing = arg;

    for (int i = 0; i < storing->plan->arguments->file_count; i++) {
        const struct buf *bytes = &storing->plan->arguments->files[i].bytes;
        if (blob_draft_add(storing->drafts[i], buf_str(bytes), bytes->len, err) < 0 ||
            blob_draft_end(storing->drafts[i], &storing->blobs[i], err) < 0 ||
            blob_draft_publish(storing->drafts[i], err) < 0)
            return -1;
    }
    return 0;
}

static int add_rows(struct db *db, void *arg, struct error *err)
{
    const struct storing *storing = arg;
    const struct caller *caller = storing->plan->caller;

    for (int i = 0; i < storing->plan->arguments->file_count; i++)
        if (files_add(db, caller->project, &storing->blobs[i], caller->name, clock_unix_ms(), err) <
            0)
            return -1;
    return 0;
}

static void on_written(void *arg, const struct error *err)
{
    struct storing *storing = arg;

    if (err)
        on_ended(storing, err);
    else
        store_write(storing->api->store, add_rows, on_ended, storing);
}

void mcp_store_files(struct api *api, const struct mcp_plan *plan, offload_done *done, void *arg)
{
    size_t count = (size_t)plan->arguments->file_count;

    if (!count) {
        done(arg, NULL);
        return;
    }
    struct storing *storing =
        xnew(struct storing, api, plan, done, arg, xalloc(count * sizeof(struct blob_draft *)),
             xalloc(count * sizeof(struct blob)));
    for (size_t i = 0; i < count; i++)
        storing->drafts[i] = blob_draft_new(api->blobs);
    offload_run(blobs_pool(api->blobs), plan->caller->project, write_files, on_written, storing);
}
