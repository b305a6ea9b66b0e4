/* Verifying, exporting and importing runs. */
#include "api/handlers.h"

#include "api/reply.h"
#include "server/archive/export.h"
#include "server/archive/import.h"
#include "server/archive/verify.h"
#include "server/http/download.h"

#include <string.h>

/* Each holds a journal in memory. A project that has none under way may always start one. */
#define MAX_IMPORTS 8

struct task {
    struct api *api;
    struct request *request;
    struct importer *importer;
    LIST_ENTRY(task) link;
};

static void task_free(struct task *task)
{
    LIST_REMOVE(task, link);
    free(task);
}

/* If it is the client that has left, nobody sees the reply. */
static void give_up(void *arg)
{
    struct task *task = arg;
    struct error err;

    import_cancel(task->importer);
    error_set(&err, ERR_UNAVAILABLE, "shutting_down", "the server is shutting down");
    request_fail(task->request, &err);
    task_free(task);
}

int runs_verify(struct request *request, void *context, struct error *err)
{
    struct api *api = context;
    struct verifier *verifier = verifier_new(api->blobs, query_get(&request->segments, "id"),
                                             seal_public_key(runner_key(api->runner)));

    download_reply(request, api->store,
                   &(struct download){NULL, "application/json", verifier_read, verifier_free,
                                      verifier, .is_long = true});
    return 0;
}

int runs_export(struct request *request, void *context, struct error *err)
{
    struct api *api = context;
    const char *run = query_get(&request->segments, "id");
    scoped_free char *name = xprintf("%s.jsonl", run);

    download_reply(request, api->store,
                   &(struct download){name, "application/x-ndjson", export_read, export_free,
                                      export_new(api->blobs, run)});
    return 0;
}

static void on_imported(void *arg, const char *run, bool is_new, const struct error *err)
{
    struct task *task = arg;
    struct error unused; /* The route takes no ?wait, which is all that could be wrong. */

    runner_review_waits(task->api->runner);
    run_reply_start(run_reply_new(task->api, task->request, is_new ? 201 : 200, &unused), run, err);
    task_free(task);
}

int imports_create(struct request *request, void *context, struct error *err)
{
    struct api *api = context;
    const char *digest = query_get(&request->query, "file");
    scoped_buf struct buf body = request_take_body(request);

    if (digest && body.len)
        return error_field(err, "invalid_parameter", NULL, "file", "cannot go with a body");
    const struct task *other;
    int count = 0, own = 0;
    LIST_FOREACH (other, &api->imports, link) {
        count++;
        own += strcmp(other->request->caller.project, request->caller.project) == 0;
    }
    if (count >= MAX_IMPORTS && own)
        return error_set(err, ERR_RATE, "too_many_imports",
                         "%d imports are under way; send it again shortly", MAX_IMPORTS);
    const struct import_order order = {api->store,
                                       api->blobs,
                                       runner_key(api->runner),
                                       request->caller.name,
                                       digest ? NULL : &body,
                                       digest,
                                       request->caller.project};
    struct task *task = xnew(struct task, api, request);
    LIST_INSERT_HEAD(&api->imports, task, link);
    task->importer = import_start(&order, on_imported, task);
    if (!request_hold(request, give_up, task))
        give_up(task);
    return 0;
}
