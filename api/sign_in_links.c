/* One-time links that sign a browser in under the caller's key. */
#include "api/handlers.h"

#include "base/clock.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/http/sessions.h"

#include <string.h>

/* A path, as only the caller knows by what address the server is reached. */
int sign_in_links_create(struct request *request, void *context, struct error *err)
{
    const struct api *api = context;
    struct buf reply = {0};
    struct json body;
    char token[DIGEST_SIZE];

    if (request_json(request, &body, err) < 0 ||
        fields_check(body, "", (const char *const[]){NULL}, err) < 0)
        return -1;
    if (caller_may(&request->caller, SCOPE_SERVER) &&
        strcmp(request->caller.project, DEFAULT_PROJECT) != 0)
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "a browser shows its key's own project; sign in with a key of %s",
                         request->caller.project);
    int64_t expires_at =
        ticket_issue(api->sessions, TICKET_LINK, request->caller.key, clock_unix_ms(), token);
    scoped_free char *path = xprintf(LINK_PATH "%s", token);
    json_open(&reply, NULL, '{');
    json_put_str(&reply, "path", path);
    json_put_time(&reply, "expires_at", expires_at);
    json_close(&reply, '}');
    request_reply_json(request, 201, &reply);
    return 0;
}
