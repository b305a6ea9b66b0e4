#include "server/tools/mcp/link.h"

#include "base/json/write.h"

/* The first is JSON-RPC's. The others are what the official SDKs send. */
enum {
    INTERNAL_ERROR = -32603,
    CONNECTION_CLOSED = -32000,
    REQUEST_TIMEOUT = -32001,
    REQUEST_CANCELLED = -32800,
};

bool mcp_is_response(struct json message)
{
    return json_get(message, "result").text || json_type(json_get(message, "error")) == JSON_OBJECT;
}

struct json mcp_result(struct json response)
{
    /* Some servers write both members, with null or an empty value for the one that is void. */
    bool is_error = json_type(json_get(response, "error")) == JSON_OBJECT;

    return is_error ? (struct json){0} : json_get(response, "result");
}

bool mcp_broke_off(struct json response)
{
    switch (json_int(json_get(json_get(response, "error"), "code"), 0)) {
    case INTERNAL_ERROR:
    case CONNECTION_CLOSED:
    case REQUEST_TIMEOUT:
    case REQUEST_CANCELLED:
        return true;
    default:
        return false;
    }
}

struct json mcp_continuation(struct json response)
{
    struct json result = mcp_result(response), state = json_get(result, "requestState");
    bool asks_nothing = json_is(json_get(result, "resultType"), "input_required") &&
                        json_count(json_get(result, "inputRequests")) == 0;

    return asks_nothing && json_type(state) == JSON_STRING ? state : (struct json){0};
}

bool mcp_answer_request(struct json message, struct buf *out)
{
    struct json id = json_get(message, "id"), method = json_get(message, "method");

    if (!method.text || (json_type(id) != JSON_NUMBER && json_type(id) != JSON_STRING))
        return false;
    json_open(out, NULL, '{');
    json_put_str(out, "jsonrpc", "2.0");
    json_put(out, "id", id);
    if (json_is(method, "ping"))
        json_put(out, "result", JSON_LITERAL("{}"));
    else
        json_put(out, "error", JSON_LITERAL("{\"code\":-32601,\"message\":\"Method not found\"}"));
    json_close(out, '}');
    return true;
}
