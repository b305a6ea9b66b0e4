#include "server/runner/credentials/call.h"

#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/egress/egress.h"
#include "server/egress/oauth.h"
#include "server/policy/exchange.h"
#include "server/runner/environment.h"
#include "server/tools/tools.h"

#include <stdio.h>
#include <string.h>

struct outgoing_call {
    struct tools *tools;
    struct egress *egress;
    struct oauth *oauth;
    struct offload *pool;
    const char *project;
    struct json target;
    struct buf arguments;    /* Kept only if the server has OAuth clients. */
    char effect_id[ID_SIZE]; /* "" for a read. */
    struct credentials *credentials;
    struct map renewed; /* The clients whose tokens have been rejected. */
    void *request;      /* This or `wait` is set. */
    struct oauth_wait *wait;
    tool_done *done;
    void *arg;
};

static tool_done on_done;

static void free_call(struct outgoing_call *call)
{
    credentials_free(call->credentials);
    map_free(&call->renewed);
    buf_free(&call->arguments);
    free(call);
}

static void send_call(struct outgoing_call *call, struct json arguments)
{
    const char *effect_id = *call->effect_id ? call->effect_id : NULL;
    scoped_free char *name = json_strdup(call->target);

    if (exchange_is_target(call->target))
        call->request = egress_start(call->egress, call->pool, call->project, call->target,
                                     arguments, effect_id, call->credentials, on_done, call);
    else
        call->request = tool_start(call->tools, call->pool, call->project, name, arguments,
                                   effect_id, call->credentials, on_done, call);
}

static void put_first(struct outgoing_call *call, const struct credentials *tokens)
{
    scoped_credentials struct credentials *others = call->credentials;

    call->credentials = credentials_join(tokens, others);
}

static void finish(struct outgoing_call *call, struct tool_outcome *outcome)
{
    scoped_buf struct buf message = {0};

    buf_puts(&message, outcome->error.message);
    credentials_scrub(call->credentials, &message);
    snprintf(outcome->error.message, sizeof(outcome->error.message), "%s", buf_str(&message));
    call->done(call->arg, outcome);
    free_call(call);
}

static void on_token(void *arg, const struct credentials *token, const struct error *err)
{
    struct outgoing_call *call = arg;

    call->wait = NULL;
    if (err) {
        finish(call, &(struct tool_outcome){TOOL_FAILED, .error = *err, .write = WRITE_REFUSED});
        return;
    }
    put_first(call, token);
    send_call(call, json_of(&call->arguments));
}

/* A request that lacked a credential was not sent, and one that got a 401 was refused. */
static void on_done(void *arg, const struct tool_outcome *reply)
{
    struct outgoing_call *call = arg;
    struct tool_outcome outcome = *reply;
    scoped_free char *names = xstrdup(reply->credentials.text);
    char *rest = *names ? names : NULL;

    call->request = NULL;
    outcome.credentials = (struct credential_names){0};
    for (const char *name; (name = strsep(&rest, " "));) {
        const char *sent = reply->http_status ? credentials_value(call->credentials, name) : NULL;
        if (!oauth_has(call->oauth, name)) {
            credential_names_add(&outcome.credentials, name);
        } else if (!sent || map_count_up(&call->renewed, name) == 1) {
            oauth_discard(call->oauth, name, sent);
            call->wait = oauth_fetch(call->oauth, name, on_token, call);
            return;
        }
    }
    finish(call, &outcome);
}

struct outgoing_call *outgoing_call_start(const struct services *services, const char *project,
                                          const struct call *call,
                                          const struct credentials *credentials, tool_done *done,
                                          void *arg)
{
    struct outgoing_call *outgoing =
        xnew(struct outgoing_call, services->tools, services->egress, services->oauth,
             services->pool, project, call->target, .done = done, .arg = arg);
    scoped_credentials struct credentials *tokens = oauth_tokens(services->oauth);

    outgoing->credentials = credentials_join(credentials, services->former_secrets);
    put_first(outgoing, tokens);
    if (tokens)
        json_put(&outgoing->arguments, NULL, call->arguments);
    if (call->write)
        memcpy(outgoing->effect_id, call->effect_id, ID_SIZE);
    send_call(outgoing, call->arguments);
    if (outgoing->request)
        return outgoing;
    free_call(outgoing);
    return NULL;
}

void outgoing_call_cancel(struct outgoing_call *outgoing)
{
    if (outgoing->wait)
        oauth_cancel(outgoing->wait);
    else if (exchange_is_target(outgoing->target))
        egress_cancel(outgoing->request);
    else
        tool_cancel(outgoing->request);
    free_call(outgoing);
}
