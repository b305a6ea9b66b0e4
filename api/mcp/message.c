#include "api/mcp/message.h"

#include "base/base64.h"
#include "base/json/write.h"
#include "base/mem.h"

#include <string.h>

#define META "io.modelcontextprotocol/"
#define STATELESS_VERSION "2026-07-28"
#define ENCODED_START "=?base64?"
#define ENCODED_END "?="

/* Newest first. */
static const char *const handshake_versions[] = {"2025-11-25", "2025-06-18"};

static int refuse(enum mcp_error code, const char *why, struct error *err)
{
    error_set(err, ERR_INVALID, "invalid_request", "%s", why);
    return code;
}

static bool is_id(struct json value)
{
    return value.len <= MCP_MAX_ID &&
           (json_type(value) == JSON_STRING || json_type(value) == JSON_NUMBER);
}

static int read_params(struct mcp_message *message, struct error *err)
{
    struct json params = message->params, meta = json_get(params, "_meta");
    struct json stated = json_get(meta, META "protocolVersion");
    struct json token = json_get(meta, "progressToken"), cancelled = json_get(params, "requestId");
    bool is_read = strcmp(message->method, "resources/read") == 0;

    if (json_present(params) && json_type(params) != JSON_OBJECT)
        return refuse(MCP_INVALID_PARAMS, "params must be an object", err);
    message->is_stateless = stated.text;
    message->arguments = json_get(params, "arguments");
    message->cursor = json_get(params, "cursor");
    if (is_id(token))
        message->progress_token = token;
    if (is_id(cancelled) && strcmp(message->method, "notifications/cancelled") == 0)
        message->cancelled = cancelled;
    json_copy(json_get(params, is_read ? "uri" : "name"), message->name, sizeof(message->name));
    json_copy(stated.text ? stated : json_get(params, "protocolVersion"), message->version,
              sizeof(message->version));
    if (stated.text && message->id.text &&
        (json_type(stated) != JSON_STRING ||
         json_type(json_get(meta, META "clientCapabilities")) != JSON_OBJECT))
        return refuse(MCP_INVALID_PARAMS,
                      "params._meta must have the string " META
                      "protocolVersion and the object " META "clientCapabilities",
                      err);
    return 0;
}

int mcp_message_read(const char *text, size_t len, struct mcp_message *message, struct error *err)
{
    struct json whole;

    *message = (struct mcp_message){0};
    if (json_parse(text, len, &whole, err) < 0)
        return MCP_PARSE_ERROR;
    if (json_type(whole) != JSON_OBJECT)
        return refuse(MCP_INVALID_REQUEST, "expected one JSON-RPC message, as an object", err);
    struct json id = json_get(whole, "id"), method = json_get(whole, "method");
    if (!method.text && (json_get(whole, "result").text || json_get(whole, "error").text))
        return 0;
    if (id.text && !is_id(id))
        return refuse(MCP_INVALID_REQUEST, "id must be a short string or a number", err);
    message->id = id;
    if (!json_is(json_get(whole, "jsonrpc"), "2.0") ||
        !*json_copy(method, message->method, sizeof(message->method)))
        return refuse(MCP_INVALID_REQUEST, "expected \"jsonrpc\": \"2.0\" and a method", err);
    message->params = json_get(whole, "params");
    return read_params(message, err);
}

static bool header_says(const char *header, const char *value)
{
    const size_t frame = strlen(ENCODED_START ENCODED_END);
    size_t len = header ? strlen(header) : 0;
    scoped_buf struct buf plain = {0};

    if (len < frame || strncmp(header, ENCODED_START, strlen(ENCODED_START)) != 0 ||
        strcmp(header + len - strlen(ENCODED_END), ENCODED_END) != 0)
        return header && strcmp(header, value) == 0;
    return base64_decode(&plain, header + strlen(ENCODED_START), len - frame) &&
           plain.len == strlen(value) && strcmp(buf_str(&plain), value) == 0;
}

static const char *find_handshake_version(const char *version)
{
    for (size_t i = 0; i < countof(handshake_versions); i++)
        if (strcmp(handshake_versions[i], version) == 0)
            return handshake_versions[i];
    return NULL;
}

int mcp_message_check(const struct mcp_message *message, const struct mcp_headers *headers,
                      struct error *err)
{
    static const char unsupported[] = "this server does not speak that revision of MCP";

    if (!message->id.text)
        return 0;
    if (!message->is_stateless) {
        if (!headers->version || find_handshake_version(headers->version) ||
            strcmp(message->method, "initialize") == 0)
            return 0;
        return strcmp(headers->version, STATELESS_VERSION) == 0
                   ? refuse(MCP_INVALID_PARAMS, "params._meta must have " META "protocolVersion",
                            err)
                   : refuse(MCP_UNSUPPORTED_VERSION, unsupported, err);
    }
    if (!header_says(headers->version, message->version) ||
        !header_says(headers->method, message->method) ||
        (*message->name && !header_says(headers->name, message->name)))
        return refuse(MCP_HEADER_MISMATCH,
                      "the headers MCP-Protocol-Version, Mcp-Method and Mcp-Name must repeat what "
                      "the body says",
                      err);
    return strcmp(message->version, STATELESS_VERSION) == 0
               ? 0
               : refuse(MCP_UNSUPPORTED_VERSION, unsupported, err);
}

const char *mcp_agreed_version(const struct mcp_message *message)
{
    return find_handshake_version(message->version) ?: handshake_versions[0];
}

void mcp_put_versions(struct buf *out, const char *key)
{
    json_open(out, key, '[');
    json_put_str(out, NULL, STATELESS_VERSION);
    for (size_t i = 0; i < countof(handshake_versions); i++)
        json_put_str(out, NULL, handshake_versions[i]);
    json_close(out, ']');
}

void mcp_put_server_info(struct buf *out, const char *key)
{
    json_put(out, key, JSON_LITERAL("{\"name\":\"reprise\",\"version\":\"" REPRISE_VERSION "\"}"));
}

static void open_message(struct buf *out)
{
    json_open(out, NULL, '{');
    json_put_str(out, "jsonrpc", "2.0");
}

void mcp_open_result(struct buf *out, struct json id, bool is_stateless)
{
    open_message(out);
    json_put(out, "id", id);
    json_open(out, "result", '{');
    if (!is_stateless)
        return;
    json_put_str(out, "resultType", "complete");
    json_open(out, "_meta", '{');
    mcp_put_server_info(out, META "serverInfo");
    json_close(out, '}');
}

void mcp_close_result(struct buf *out)
{
    json_close(out, '}');
    json_close(out, '}');
}

void mcp_write_error(struct buf *out, struct json id, enum mcp_error code, const char *message,
                     const char *version)
{
    open_message(out);
    json_put(out, "id", id);
    json_open(out, "error", '{');
    json_put_int(out, "code", code);
    json_put_str(out, "message", message);
    if (code == MCP_UNSUPPORTED_VERSION) {
        json_open(out, "data", '{');
        mcp_put_versions(out, "supported");
        json_put_str(out, "requested", version);
        json_close(out, '}');
    }
    json_close(out, '}');
    json_close(out, '}');
}

void mcp_write_progress(struct buf *out, struct json token, int64_t count, const struct buf *text)
{
    open_message(out);
    json_put_str(out, "method", "notifications/progress");
    json_open(out, "params", '{');
    json_put(out, "progressToken", token);
    json_put_int(out, "progress", count);
    json_put_buf(out, "message", text);
    json_close(out, '}');
    json_close(out, '}');
}
