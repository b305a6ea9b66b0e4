#include "server/tools/mcp/link.h"

#include "base/json_write.h"

bool mcp_is_response(struct json message)
{
    return json_get(message, "result").text || json_type(json_get(message, "error")) == JSON_OBJECT;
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
