/* /v1/schedules. */
#include "api/handlers.h"

#include "api/reply.h"
#include "base/json/fields.h"
#include "server/jobs/schedules/schedules.h"
#include "server/jobs/schedules/view.h"

#define YEAR_2000_MS 946684800000
#define YEAR_9000_MS 221845392000000

static const char *name_of(const struct request *request)
{
    return query_get(&request->segments, "name");
}

int schedules_index(struct request *request, void *api, struct error *err)
{
    return list_reply(api, request, view_schedules, err);
}

int schedules_show(struct request *request, void *api, struct error *err)
{
    const char *after = query_get(&request->query, "after");
    struct view_query query = {name_of(request), .created.set = after != NULL};

    if (after && (!clock_parse(after, &query.created.after) || query.created.after < YEAR_2000_MS ||
                  query.created.after > YEAR_9000_MS))
        return error_field(
            err, "invalid_parameter", NULL, "after",
            "expected a time such as 2030-03-01T00:00:00Z, in the years 2000 to 9000");
    if (view_read_limit(request, &query, err) < 0)
        return -1;
    view_reply(api, request, view_schedule, &query);
    return 0;
}

static void send_schedule(void *request, struct buf *schedule, const struct error *err)
{
    if (err)
        request_fail(request, err);
    else
        request_reply_json(request, 200, schedule);
}

static int change(struct request *request, const struct api *api, enum schedule_change kind,
                  struct error *err)
{
    struct run_request order = {.author = request->caller.name, .project = request->caller.project};

    if (kind == SCHEDULE_PUT && request_json(request, &order.body, err) < 0)
        return -1;
    schedules_change(api->schedules, kind, name_of(request), &order, send_schedule, request);
    return 0;
}

int schedules_store(struct request *request, void *api, struct error *err)
{
    return change(request, api, SCHEDULE_PUT, err);
}

int schedules_pause(struct request *request, void *api, struct error *err)
{
    return change(request, api, SCHEDULE_PAUSE, err);
}

int schedules_resume(struct request *request, void *api, struct error *err)
{
    return change(request, api, SCHEDULE_RESUME, err);
}

int schedules_remove(struct request *request, void *api, struct error *err)
{
    return change(request, api, SCHEDULE_DELETE, err);
}

int schedules_run(struct request *request, void *context, struct error *err)
{
    struct api *api = context;
    struct run_request order = {.author = request->caller.name, .project = request->caller.project};

    if (read_idempotency_key(request, &order.idempotency_key, err) < 0 ||
        request_json(request, &order.body, err) < 0 ||
        fields_check(order.body, "", FIELDS(NULL), err) < 0)
        return -1;
    struct run_reply *reply = run_reply_new(api, request, 201, err);
    if (!reply)
        return -1;
    schedules_run_now(api->schedules, name_of(request), &order, run_reply_start, reply);
    return 0;
}
