#include "server/tools/mcp/shapes.h"

#include "base/crypto.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/schema/schema.h"

#include <ctype.h>
#include <string.h>

#define MAX_NAME 126
/* With its digest, it fits the 64 characters that providers allow. */
#define MAX_STEM 54
/* A part may repeat the whole, a member, or an item of a member. */
#define REPEAT_DEPTH 2
#define OTHER_CONTENT "_content"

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

bool mcp_name_is_lossy(const char *prefix, const char *name)
{
    bool has_word = false;

    for (const char *at = name; *at; at++) {
        if (!isascii(*at))
            return true;
        has_word |= isalnum((unsigned char)*at) != 0;
    }
    return !has_word || strlen(prefix) + strlen(name) > MAX_NAME;
}

char *mcp_distinct_name(const char *prefix, const char *name)
{
    scoped_free char *whole = xprintf("%s%s", prefix, name);
    scoped_buf struct buf stem = {0};
    char digest[DIGEST_SIZE];

    for (const char *at = whole; *at && stem.len < MAX_STEM; at++) {
        if (isalnum((unsigned char)*at))
            buf_putc(&stem, *at);
        else if (stem.len && stem.data[stem.len - 1] != '_')
            buf_putc(&stem, '_');
    }
    if (stem.len && stem.data[stem.len - 1] == '_')
        buf_truncate(&stem, stem.len - 1);
    sha256_hex(whole, strlen(whole), digest);
    return xprintf("%s%s_%.8s", isdigit((unsigned char)*buf_str(&stem)) ? "_" : "",
                   stem.len ? stem.data : "tool", digest);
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
    if (!*separator && json_present(json_get(result, "structuredContent")))
        json_minify(out, json_get(result, "structuredContent"));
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

/* Equal values have equal digests, and so have a string that holds JSON and that JSON. */
static void digest_of(struct json value, char digest[DIGEST_SIZE])
{
    scoped_buf struct buf text = {0};
    scoped_buf struct buf canonical = {0};
    struct json inner;

    json_decode(value, &text);
    if (text.len && json_parse(text.data, text.len, &inner, IGNORE_ERROR) == 0)
        value = inner;
    if (json_canonical(&canonical, value, IGNORE_ERROR) < 0)
        json_minify(&canonical, value);
    sha256_hex(buf_str(&canonical), canonical.len, digest);
}

/* Takes out of `texts` those that `value` holds. */
static void strike_repeats(struct map *texts, struct json value, int depth)
{
    char digest[DIGEST_SIZE];
    struct json key = {0}, item = {0};
    enum json_type type = json_type(value);

    digest_of(value, digest);
    map_remove(texts, digest);
    while (depth > 0 && texts->root && (type == JSON_OBJECT || type == JSON_ARRAY) &&
           json_next(value, type == JSON_OBJECT ? &key : NULL, &item))
        strike_repeats(texts, item, depth - 1);
}

/* Writes an array of the parts that say more than `structured`, which may be absent. */
static void put_new_parts(struct buf *out, struct json content, struct json structured)
{
    scoped_map struct map texts = {0};
    char digest[DIGEST_SIZE];
    bool compares = json_present(structured);

    json_each (part, content) {
        if (compares && text_of(part).text && !json_is(text_of(part), "")) {
            digest_of(text_of(part), digest);
            map_put(&texts, digest, &texts);
        }
    }
    if (texts.root)
        strike_repeats(&texts, structured, REPEAT_DEPTH);
    json_open(out, NULL, '[');
    json_each (part, content) {
        bool is_compared = compares && text_of(part).text;
        if (is_compared)
            digest_of(text_of(part), digest);
        if (!is_compared || map_get(&texts, digest))
            put_part(out, part);
    }
    json_close(out, ']');
}

void mcp_put_value(struct buf *out, struct json result)
{
    struct json structured = json_get(result, "structuredContent");
    scoped_buf struct buf parts = {0};

    put_new_parts(&parts, json_get(result, "content"), structured);
    struct json first = json_at(json_of(&parts), 0);
    struct json content = json_at(json_of(&parts), 1).text ? json_of(&parts) : first;
    if (!json_present(structured) || !content.text) {
        json_put(out, NULL, content.text ? content : structured);
        return;
    }
    json_open(out, NULL, '{');
    if (json_type(structured) == JSON_OBJECT && !json_get(structured, OTHER_CONTENT).text)
        json_put_members(out, structured, NULL);
    else
        json_put(out, "result", structured);
    json_put(out, OTHER_CONTENT, content);
    json_close(out, '}');
}
