/* One-time links that sign a browser in under the caller's key. */
#include "api/handlers.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/http/cluster/access.h"

#include <string.h>

struct link {
    struct request *request;
    struct new_ticket ticket;
};

/* A path, as only the caller knows by what address the server is reached. */
static void on_issued(void *arg, const struct error *err)
{
    scoped_free struct link *link = arg;
    scoped_free char *path = xprintf(LINK_PATH "%s", link->ticket.token);
    struct buf reply = {0};

    if (err) {
        request_fail(link->request, err);
        return;
    }
    json_open(&reply, NULL, '{');
    json_put_str(&reply, "path", path);
    json_put_time(&reply, "expires_at", link->ticket.expires_at);
    json_close(&reply, '}');
    request_reply_json(link->request, 201, &reply);
}

int sign_in_links_create(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    struct json body;

    if (request_json(request, &body, err) < 0 ||
        fields_check(body, "", (const char *const[]){NULL}, err) < 0)
        return -1;
    if (caller_may(&request->caller, SCOPE_SERVER) &&
        strcmp(request->caller.project, DEFAULT_PROJECT) != 0)
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "a browser shows its key's own project; sign in with a key of %s",
                         request->caller.project);
    struct link *link = xnew(struct link, request);
    access_issue_ticket(api->auth, TICKET_LINK, request->caller.key, &link->ticket, on_issued,
                        link);
    return 0;
}
