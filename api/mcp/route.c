/* Takes each message to what answers it. */
#include "api/mcp/mcp.h"

#include "api/mcp/attachments.h"
#include "api/mcp/call.h"
#include "api/mcp/tools.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/http/problem.h"
#include "server/runner/runner.h"
#include "storage/store.h"

#include <stdio.h>
#include <string.h>

struct exchange {
    struct api *api;
    struct request *request;
    struct mcp_request asked;
    int fault;        /* An mcp_error, or 0. */
    struct error why; /* Of that; or else of a call's arguments, if it has a code. */
    const struct catalog *catalog;
    struct buf response;
};

void mcp_error_extra(struct buf *out, const struct error *err)
{
    scoped_buf struct buf response = {0};

    mcp_write_error(&response, (struct json){0},
                    problem_status(err) < 500 ? MCP_REFUSED : MCP_INTERNAL_ERROR, err->message,
                    NULL);
    json_splice(out, json_of(&response));
}

static void exchange_free(struct exchange *exchange)
{
    mcp_request_free(&exchange->asked);
    buf_free(&exchange->response);
    free(exchange);
}

static void send_error(struct exchange *exchange, int status, enum mcp_error code, const char *why)
{
    const struct mcp_message *message = &exchange->asked.message;

    buf_free(&exchange->response);
    mcp_write_error(&exchange->response, message->id, code, why, message->version);
    request_reply_json(exchange->request, status, &exchange->response);
    exchange_free(exchange);
}

static void send_result(void *arg, const struct error *err)
{
    struct exchange *exchange = arg;

    if (err && problem_status(err) < 500) {
        bool is_missing = err->kind == ERR_NOT_FOUND && !exchange->asked.message.is_stateless;
        send_error(exchange, 200, is_missing ? MCP_RESOURCE_NOT_FOUND : MCP_INVALID_PARAMS,
                   err->message);
        return;
    }
    if (err) {
        request_fail(exchange->request, err);
    } else {
        mcp_close_result(&exchange->response);
        request_reply_json(exchange->request, 200, &exchange->response);
    }
    exchange_free(exchange);
}

static void describe_server(struct buf *out)
{
    json_put(out, "capabilities", JSON_LITERAL("{\"tools\":{},\"resources\":{}}"));
    json_put(out, "instructions", mcp_instructions());
}

static void discover(struct exchange *exchange)
{
    mcp_put_versions(&exchange->response, "supportedVersions");
    describe_server(&exchange->response);
    send_result(exchange, NULL);
}

/* The session only tells whose request a cancellation names, so none is stored or ever lost. */
static void initialize(struct exchange *exchange)
{
    char session[DIGEST_SIZE];

    random_hex(session);
    request_set_header(exchange->request, MCP_SESSION_HEADER, session);
    json_put_str(&exchange->response, "protocolVersion",
                 mcp_agreed_version(&exchange->asked.message));
    mcp_put_server_info(&exchange->response, "serverInfo");
    describe_server(&exchange->response);
    send_result(exchange, NULL);
}

static int read_tools(struct db *db, void *arg, struct error *err)
{
    struct exchange *exchange = arg;
    scoped_free char *cursor = json_strdup(exchange->asked.message.cursor);
    const struct request *request = exchange->request;

    return mcp_put_tools(db,
                         &(struct view_query){.project = request->caller.project,
                                              .agent = query_get(&request->query, "python_agent"),
                                              .catalog = exchange->catalog,
                                              .cursor = cursor && *cursor ? cursor : NULL},
                         &exchange->response, err);
}

static void list_tools(struct exchange *exchange)
{
    const char *project = exchange->request->caller.project;

    exchange->catalog = runner_catalog(exchange->api->runner, project);
    store_read(exchange->api->store, project, read_tools, send_result, exchange);
}

/* Arguments are the model's to correct, so their faults are results. */
static void call_tool(struct exchange *exchange)
{
    if (!exchange->why.code) {
        mcp_call_start(exchange->api, exchange->request, &exchange->asked);
        exchange_free(exchange);
    } else if (exchange->why.kind == ERR_NOT_FOUND) {
        send_error(exchange, 200, MCP_INVALID_PARAMS, exchange->why.message);
    } else {
        mcp_put_refusal(&exchange->response, &exchange->why);
        send_result(exchange, NULL);
    }
}

static int read_file(struct db *db, void *arg, struct error *err)
{
    struct exchange *exchange = arg;

    return mcp_put_resource(db, exchange->api->blobs, exchange->request->caller.project,
                            exchange->asked.message.name, &exchange->response, err);
}

static void read_resource(struct exchange *exchange)
{
    store_read(exchange->api->store, exchange->request->caller.project, read_file, send_result,
               exchange);
}

static const struct method {
    const char *name;
    void (*answer)(struct exchange *exchange); /* Or NULL, if there is nothing to add. */
    bool is_cacheable;
    const char *empty_list; /* Files are reached by the links in results. */
} methods[] = {
    {"server/discover", discover, true},
    {"initialize", initialize},
    {"ping"},
    {"tools/list", list_tools, true},
    {"tools/call", call_tool},
    {"resources/list", NULL, true, "resources"},
    {"resources/templates/list", NULL, true, "resourceTemplates"},
    {"resources/read", read_resource, true},
};

static void dispatch(struct exchange *exchange)
{
    const struct mcp_message *message = &exchange->asked.message;
    const struct method *method = methods;
    struct buf *out = &exchange->response;

    while (method < methods + countof(methods) && strcmp(method->name, message->method) != 0)
        method++;
    if (method == methods + countof(methods)) {
        /* After a handshake, a 404 would mean that the session is lost. */
        send_error(exchange, message->is_stateless ? 404 : 200, MCP_METHOD_NOT_FOUND,
                   "this server has no such method");
        return;
    }
    mcp_open_result(out, message->id, message->is_stateless);
    if (method->is_cacheable && message->is_stateless) {
        json_put_str(out, "cacheScope", "private");
        json_put_int(out, "ttlMs", 0);
    }
    if (method->empty_list)
        json_put(out, method->empty_list, JSON_LITERAL("[]"));
    if (method->answer)
        method->answer(exchange);
    else
        send_result(exchange, NULL);
}

static int read_message(void *arg, struct error *err)
{
    struct exchange *exchange = arg;
    struct mcp_request *asked = &exchange->asked;
    struct error why;
    size_t len = 0;
    const char *body = request_body(exchange->request, &len);

    buf_add(&asked->text, body, len);
    exchange->fault = mcp_message_read(buf_str(&asked->text), len, &asked->message, &why);
    if (exchange->fault || (strcmp(asked->message.method, "tools/call") == 0 &&
                            mcp_arguments_read(asked->message.name, asked->message.arguments,
                                               &asked->arguments, &why) < 0))
        exchange->why = why;
    return 0;
}

static void on_read(void *arg, const struct error *unused)
{
    struct exchange *exchange = arg;
    struct request *request = exchange->request;
    struct mcp_message *message = &exchange->asked.message;
    struct error err;

    if (request_still_wanted(request, &err) < 0) {
        request_fail(request, &err);
        exchange_free(exchange);
        return;
    }
    struct mcp_headers headers = {request_header(request, "MCP-Protocol-Version"),
                                  request_header(request, "Mcp-Method"),
                                  request_header(request, "Mcp-Name")};
    if (!exchange->fault)
        exchange->fault = mcp_message_check(message, &headers, &exchange->why);
    if (exchange->fault) {
        if (!*message->version && headers.version)
            snprintf(message->version, sizeof(message->version), "%s", headers.version);
        send_error(exchange, 400, exchange->fault, exchange->why.message);
    } else if (message->id.text) {
        dispatch(exchange);
    } else {
        if (message->cancelled.text)
            mcp_call_cancel(exchange->api, request, message->cancelled);
        request_reply(request, 202, "application/json", &exchange->response);
        exchange_free(exchange);
    }
}

/* Over plain HTTP, a page that has rebound its own name to this server has that name in Host too.
 */
static bool is_own_origin(const struct request *request, const char *origin)
{
    const char *host = request_header(request, "Host") ?: "", *port = strrchr(host, ':');
    scoped_free char *own = xprintf("http%s://%s", request->over_tls ? "s" : "", host);
    scoped_free char *name =
        xmemdup(host, port && !strchr(port, ']') ? (size_t)(port - host) : strlen(host));
    bool is_trusted = request->over_tls;

    for (const char *const *local = FIELDS("localhost", "127.0.0.1", "[::1]"); *local; local++)
        is_trusted |= strcmp(name, *local) == 0;
    return is_trusted && strcmp(origin, own) == 0;
}

int mcp_post(struct request *request, void *api, struct error *err)
{
    const char *origin = request_header(request, "Origin");

    if (origin && !is_own_origin(request, origin))
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "/mcp takes no request from a web page of another origin");
    request_read_body(request, read_message, on_read, xnew(struct exchange, api, request));
    return 0;
}
