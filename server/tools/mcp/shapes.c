#include "server/tools/mcp/shapes.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "server/schema/schema.h"

#include <ctype.h>
#include <string.h>

#define MAX_NAME 126

char *mcp_python_name(const char *prefix, const char *name)
{
    struct buf out = {0};
    unsigned char first = (unsigned char)(*prefix ? *prefix : *name);

    buf_printf(&out, "%s%s%s", isdigit(first) ? "_" : "", prefix, name);
    if (out.len > MAX_NAME)
        buf_truncate(&out, MAX_NAME);
    for (size_t i = 0; i < out.len; i++)
        if (!isalnum((unsigned char)out.data[i]))
            out.data[i] = '_';
    if (!is_python_name(buf_str(&out)) || strcmp(buf_str(&out), "final_answer") == 0)
        buf_putc(&out, '_');
    return buf_take(&out);
}

/* Keeps each keyword that is valid by itself, of those that tell a model how to call. */
static void put_outline_of(struct buf *out, struct json schema, const char *const *keywords)
{
    for (; *keywords; keywords++) {
        scoped_buf struct buf alone = {0};
        json_open(&alone, NULL, '{');
        json_put_optional(&alone, *keywords, json_get(schema, *keywords));
        json_close(&alone, '}');
        if (schema_check(json_of(&alone), "", IGNORE_ERROR) == 0)
            json_put_members(out, json_of(&alone), NULL);
    }
}

static void write_outline(struct buf *out, struct json schema)
{
    struct json properties = json_get(schema, "properties");

    json_open(out, NULL, '{');
    json_put_str(out, "type", "object");
    json_open(out, "properties", '{');
    json_each_member (name, property, properties) {
        json_put_key(out, name);
        json_open(out, NULL, '{');
        put_outline_of(out, property, FIELDS("type", "description", "enum", "default", "items"));
        json_close(out, '}');
    }
    json_close(out, '}');
    put_outline_of(out, schema, FIELDS("required"));
    if (json_true(json_get(schema, "additionalProperties")))
        json_put_bool(out, "additionalProperties", true);
    json_close(out, '}');
}

int mcp_put_parameters(struct buf *out, const char *key, struct json schema, struct error *err)
{
    scoped_buf struct buf outline = {0};

    if (!json_is(json_get(schema, "type"), "object")) {
        error_set(err, ERR_INVALID, "invalid_field", "inputSchema is not that of an object");
    } else if (schema_check(schema, "inputSchema", err) == 0) {
        json_put(out, key, schema);
        return 0;
    }
    write_outline(&outline, schema);
    json_put(out, key,
             schema_check(json_of(&outline), "", IGNORE_ERROR) == 0
                 ? json_of(&outline)
                 : JSON_LITERAL("{\"type\":\"object\"}"));
    return -1;
}

static struct json text_of(struct json part)
{
    struct json resource = json_get(part, "resource");
    struct json text = json_get(resource.text ? resource : part, "text");

    return json_type(text) == JSON_STRING ? text : (struct json){0};
}

void mcp_add_text(struct buf *out, struct json result)
{
    struct json content = json_get(result, "content");
    const char *separator = "";

    json_each (part, content) {
        struct json text = text_of(part);
        if (text.text) {
            buf_puts(out, separator);
            json_decode(text, out);
            separator = "\n";
        }
    }
}

static void put_part(struct buf *out, struct json part)
{
    struct json resource = json_get(part, "resource"), text = text_of(part);
    struct json data = resource.text ? json_get(resource, "blob") : json_get(part, "data");
    scoped_buf struct buf url = {0};

    if (text.text || json_type(data) != JSON_STRING) {
        json_put(out, NULL, text.text ? text : part);
        return;
    }
    buf_puts(&url, "data:");
    json_decode(json_get(resource.text ? resource : part, "mimeType"), &url);
    buf_puts(&url, ";base64,");
    json_decode(data, &url);
    json_put_buf(out, NULL, &url);
}

void mcp_put_value(struct buf *out, struct json result)
{
    struct json structured = json_get(result, "structuredContent");
    struct json content = json_get(result, "content");

    if (json_present(structured) || !json_at(content, 0).text) {
        json_put(out, NULL, structured);
    } else if (json_count(content) == 1) {
        put_part(out, json_at(content, 0));
    } else {
        json_open(out, NULL, '[');
        json_each (part, content)
            put_part(out, part);
        json_close(out, ']');
    }
}
