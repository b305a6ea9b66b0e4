/* The table of E2B's routes, who may call them, and how they fail. */
#include "api/e2b/handlers.h"

#include "api/e2b/replies.h"
#include "base/json/fields.h"
#include "base/log.h"
#include "server/cluster/outage.h"

#include <string.h>

#define SANDBOX_HEADER "E2b-Sandbox-Id"

/* Every handler finds its sandbox only in the caller's project. */
#define ROUTE(...)                                                 \
    {                                                              \
        __VA_ARGS__, .checks_project = true, .cannot_resume = true \
    }
#define LIST_PARAMETERS \
    FIELDS("metadata", "state", "order", "startedAfter", "template", "nextToken", "limit")

static const struct route routes[] = {
    ROUTE("POST", "/v2/sandboxes", SCOPE_RUN, e2b_create),
    ROUTE("POST", "/sandboxes", SCOPE_RUN, e2b_create),
    ROUTE("GET", "/v2/sandboxes", SCOPE_READ, e2b_list, LIST_PARAMETERS),
    ROUTE("GET", "/sandboxes/{id}", SCOPE_READ, e2b_show),
    ROUTE("DELETE", "/sandboxes/{id}", SCOPE_RUN, e2b_kill),
    ROUTE("POST", "/v2/sandboxes/{id}/connect", SCOPE_RUN, e2b_connect),
    ROUTE("POST", "/sandboxes/{id}/connect", SCOPE_RUN, e2b_connect),
    ROUTE("POST", "/sandboxes/{id}/timeout", SCOPE_RUN, e2b_set_timeout),
    ROUTE("POST", "/sandboxes/{id}/pause", SCOPE_RUN, e2b_pause),

    ROUTE("GET", "/health", SCOPE_RUN, e2b_health),
    ROUTE("POST", "/execute", SCOPE_RUN, e2b_execute, .body = BODY_LARGE),
    ROUTE("POST", "/process.Process/Start", SCOPE_RUN, e2b_start_process, .body = BODY_LARGE),
    ROUTE("POST", "/process.Process/List", SCOPE_RUN, e2b_call, .detail = "list_commands"),
    ROUTE("POST", "/process.Process/SendSignal", SCOPE_RUN, e2b_call, .detail = "send_signal"),
    ROUTE("GET", "/files", SCOPE_RUN, e2b_read_file, FIELDS("path", "username")),
    ROUTE("POST", "/files", SCOPE_RUN, e2b_write_files, FIELDS("path", "username"),
          .body = BODY_LARGE),
    ROUTE("POST", "/filesystem.Filesystem/Stat", SCOPE_RUN, e2b_call, .detail = "stat"),
    ROUTE("POST", "/filesystem.Filesystem/ListDir", SCOPE_RUN, e2b_call, .detail = "list_dir"),
    ROUTE("POST", "/filesystem.Filesystem/MakeDir", SCOPE_RUN, e2b_call, .detail = "make_dir"),
    ROUTE("POST", "/filesystem.Filesystem/Move", SCOPE_RUN, e2b_call, .detail = "move"),
    ROUTE("POST", "/filesystem.Filesystem/Remove", SCOPE_RUN, e2b_call, .detail = "remove"),
    {NULL},
};

static bool takes_token(const struct route *route)
{
    return route && !strstr(route->path, "/sandboxes");
}

/* The sandbox is the one that the token names, so no header can point the token at another. */
static int identify_token(const struct auth *auth, struct request *request, struct error *err)
{
    const char *token = request_header(request, TOKEN_HEADER);
    const char *named = request_header(request, SANDBOX_HEADER);
    char run[ID_SIZE];

    if (!token)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "send the sandbox's access token in " TOKEN_HEADER
                         "; Reprise does not serve signed URLs");
    if (auth_identify_token(auth, token, &request->caller, run, err) < 0)
        return -1;
    if (named && strcmp(named, run) != 0)
        return error_set(err, ERR_UNAUTHORIZED, "unauthorized",
                         "that access token is another sandbox's");
    return query_add(&request->segments, "id", run, strlen(run), err);
}

static int identify(const struct auth *auth, struct request *request, struct error *err)
{
    const char *key = request_header(request, KEY_HEADER);

    if (takes_token(request->route))
        return identify_token(auth, request, err);
    if ((key ? auth_identify_key(auth, key, &request->caller, err)
             : auth_identify(auth, request_header(request, "Authorization"), &request->caller,
                             err)) < 0)
        return -1;
    return auth_enter_project(auth, &request->caller, request_header(request, PROJECT_HEADER), err);
}

static bool claims(const struct request *request)
{
    return request_header(request, SANDBOX_HEADER) ||
           (request_header(request, KEY_HEADER) && !request_header(request, "Authorization"));
}

void e2b_fail(struct request *request, const struct error *err)
{
    int status = e2b_status(err, takes_token(request->route));
    struct buf body = {0};

    if (error_is_ours(err))
        log_failure(err, NULL, "the request %s failed with %s: %s", request->id, err->code,
                    err->message);
    if (status == 502)
        request_set_header(request, "Should-Retry", "false");
    e2b_put_error(&body, status, err->message);
    request_reply_json(request, status, &body);
}

void e2b_reply_empty(struct request *request)
{
    request_reply(request, 204, "application/json", &(struct buf){0});
}

static void fail(struct request *request, void *context, const struct error *err)
{
    e2b_fail(request, err);
}

struct route_table e2b_route_table(struct api *api)
{
    return (struct route_table){routes, api, fail, identify, claims};
}
