/* The routes of one artifact. */
#include "api/handlers.h"

#include "base/json/fields.h"
#include "server/http/download.h"
#include "server/views/render.h"
#include "storage/store.h"

#include <string.h>

struct lookup {
    struct api *api;
    struct request *request;
    char *id, *author;
    struct artifact artifact;
};

static void lookup_free(struct lookup *lookup)
{
    free(lookup->id);
    free(lookup->author);
    free(lookup);
}

static int find(struct db *db, void *arg, struct error *err)
{
    struct lookup *lookup = arg;

    return artifact_find(db, lookup->id, &lookup->artifact, err);
}

static int look_up(struct request *request, struct api *api, store_done *then)
{
    struct lookup *lookup =
        xnew(struct lookup, api, request, xstrdup(query_get(&request->segments, "id")),
             xstrdup(request->caller.name));

    store_read(api->store, request->caller.project, find, then, lookup);
    return 0;
}

static void send_artifact(void *arg, const struct error *err)
{
    struct lookup *lookup = arg;
    struct buf body = {0};

    if (err) {
        request_fail(lookup->request, err);
    } else {
        render_artifact(&body, &lookup->artifact);
        request_reply_json(lookup->request, 200, &body);
    }
    lookup_free(lookup);
}

int artifacts_show(struct request *request, void *api, struct error *err)
{
    return look_up(request, api, send_artifact);
}

static void send_content(void *arg, const struct error *err)
{
    struct lookup *lookup = arg;
    const struct artifact *artifact = &lookup->artifact;

    if (err)
        request_fail(lookup->request, err);
    else
        download_blob(lookup->request, lookup->api->store, lookup->api->blobs, &artifact->blob,
                      basename(artifact->path));
    lookup_free(lookup);
}

int artifacts_content(struct request *request, void *api, struct error *err)
{
    return look_up(request, api, send_content);
}

static int promote(struct db *db, void *arg, struct error *err)
{
    struct lookup *lookup = arg;

    return artifact_promote(db, &lookup->artifact, lookup->author, err);
}

/* The artifact is found first, apart, so that the one writer never waits for it. */
static void start_promoting(void *arg, const struct error *err)
{
    struct lookup *lookup = arg;

    if (err || lookup->artifact.promotion.at)
        send_artifact(lookup, err);
    else
        store_write(lookup->api->store, promote, send_artifact, lookup);
}

int artifacts_promote(struct request *request, void *api, struct error *err)
{
    struct json body;

    if (request_json(request, &body, err) < 0 || fields_check(body, "", FIELDS(NULL), err) < 0)
        return -1;
    return look_up(request, api, start_promoting);
}
