#include "server/http/admission.h"

#include "base/clock.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/http/connection/connection.h"
#include "server/http/router.h"
#include "server/request/projects.h"
#include "storage/artifacts.h"
#include "storage/jobs/retry_batches.h"
#include "storage/jobs/schedules.h"
#include "storage/tables/runs.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define MINUTE_MS 60000.0

/* Holds a minute's requests when full, and fills evenly. */
struct bucket {
    double tokens;
    int64_t filled_ms;
};

struct admission {
    const struct auth *auth;
    struct map buckets_by_project;
    LIST_HEAD(, request) admitted;
};

/* What a {segment} of a route's path names, by the segment before it. */
static const struct collection {
    const char *name;
    /* NULL where a name means something only within the caller's project, or within the run
     * before it, so that no look-up can leave them. */
    int (*check)(struct db *db, const char *project, const char *id, struct error *err);
} collections[] = {
    {"runs", runs_check_project},
    {"artifacts", artifact_check_project},
    {"retries", retry_batches_check_project},
    {"schedules", schedules_check_project},
    {"steps", NULL},
    {"images", NULL},
    {"uploads", NULL},
    {"agents", NULL},
    {"models", NULL},
    {"keys", NULL},
};

struct admission *admission_new(const struct auth *auth)
{
    return xnew(struct admission, .auth = auth);
}

void admission_free(struct admission *admission)
{
    if (!admission)
        return;
    map_free_with_values(&admission->buckets_by_project);
    free(admission);
}

int admission_charge(struct admission *admission, struct request *request, struct error *err)
{
    const char *project = request->caller.project;
    int64_t rate = projects_catalog(admission->auth->projects, project)->limits.requests_per_minute;
    struct bucket *bucket = map_get(&admission->buckets_by_project, project);
    double per_ms = (double)rate / MINUTE_MS;
    int64_t now = clock_monotonic_ms();

    /* The key that floods a project must not keep its administrator from revoking it. */
    if (request->route->scope >= SCOPE_ADMIN)
        return 0;
    if (!bucket) {
        bucket = xnew(struct bucket, .tokens = (double)rate, .filled_ms = now);
        map_put(&admission->buckets_by_project, project, bucket);
    }
    bucket->tokens =
        fmin((double)rate, bucket->tokens + (double)(now - bucket->filled_ms) * per_ms);
    bucket->filled_ms = now;
    if (bucket->tokens >= 1) {
        bucket->tokens--;
        return 0;
    }
    request->retry_after = (int)ceil((1 - bucket->tokens) / per_ms / 1000);
    return error_set(err, ERR_RATE, "rate_limited",
                     "the project %s may send %" PRId64 " requests a minute; try again in %d s",
                     project, rate, request->retry_after);
}

static const struct collection *collection_of(const char *path, const char *segment)
{
    for (size_t i = 0; i < countof(collections); i++) {
        scoped_free char *pattern = xprintf("/%s/{%s}", collections[i].name, segment);
        if (strstr(path, pattern))
            return &collections[i];
    }
    return NULL;
}

static int check_segments(struct db *db, void *arg, struct error *err)
{
    const struct request *request = arg;

    for (size_t i = 0; i < request->segments.count; i++) {
        const struct query_item *segment = &request->segments.items[i];
        const struct collection *collection = collection_of(request->route->path, segment->name);
        if (!collection)
            return error_set(err, ERR_INTERNAL, "internal_error",
                             "server/http/admission.c does not say who owns {%s} in %s",
                             segment->name, request->route->path);
        if (collection->check &&
            collection->check(db, request->caller.project, segment->value, err) < 0)
            return -1;
    }
    return 0;
}

void admission_grant(struct admission *admission, struct request *request, store_done *done)
{
    LIST_INSERT_HEAD(&admission->admitted, request, admitted);
    if (!request->segments.count || request->route->checks_project || request->all_projects)
        done(request, NULL);
    else
        store_lookup(admission->auth->store, request->caller.project, check_segments, done,
                     request);
}

void admission_revoke(struct admission *admission, const char *digest)
{
    for (struct request *request = LIST_FIRST(&admission->admitted), *next; request;
         request = next) {
        next = LIST_NEXT(request, admitted);
        if (strcmp(request->caller.key, digest) != 0)
            continue;
        request->revoked = true;
        if (request->connection)
            connection_release(request->connection);
    }
}
