#include "server/tools/openapi/document.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/schema/schema.h"
#include "server/tools/openapi/yaml.h"

#include <ctype.h>
#include <string.h>
#include <uniconv.h>

#define BUDGET_BASE ((int64_t)16 << 20)
#define BUDGET_PER_BYTE 32
#define COST_VISIT 64
#define MAX_CHAIN 32
#define UTF8_MARK "\xEF\xBB\xBF"

static int read_text(struct document *document, const char *text, size_t len, struct error *err)
{
    size_t at = len >= 3 && memcmp(text, UTF8_MARK, 3) == 0 ? 3 : 0;
    struct json value;

    while (at < len && isspace((unsigned char)text[at]))
        at++;
    bool is_json = at < len && (text[at] == '{' || text[at] == '/');
    for (at += is_json; at < len && isspace((unsigned char)text[at]);)
        at++;
    /* Broken JSON is not tried as YAML, to which a comment would be part of a name. */
    if (!is_json || (at < len && (isalpha((unsigned char)text[at]) || text[at] == '\'')))
        return yaml_to_json(&document->text, text, len, err);
    if (json_parse(text, len, &value, err) < 0)
        return -1;
    json_minify(&document->text, value);
    return 0;
}

static int check_version(struct json root, struct error *err)
{
    struct json version = json_get(root, "openapi");
    const char *digits = version.text ? version.text + (json_type(version) == JSON_STRING) : "";

    if (json_get(root, "swagger").text)
        return error_set(err, ERR_INVALID, "invalid_field",
                         "is Swagger 2.0; convert it to OpenAPI 3.0 or 3.1");
    if (strncmp(digits, "3.0", 3) != 0 && strncmp(digits, "3.1", 3) != 0)
        return error_set(err, ERR_INVALID, "invalid_field",
                         "is not an OpenAPI document whose \"openapi\" is 3.0 or 3.1");
    return 0;
}

int document_read(struct document *document, const char *bytes, size_t len, struct error *err)
{
    scoped_free char *converted = NULL;

    if (len > DOCUMENT_MAX_BYTES)
        return error_set(err, ERR_TOO_LARGE, "invalid_field", "is larger than 32 MiB");
    if (len >= 2 && (memcmp(bytes, "\xFF\xFE", 2) == 0 || memcmp(bytes, "\xFE\xFF", 2) == 0)) {
        converted =
            (char *)u8_conv_from_encoding("UTF-16", iconveh_error, bytes, len, NULL, NULL, &len);
        if (!converted)
            return error_set(err, ERR_INVALID, "invalid_field", "is not valid UTF-16");
    }
    if (read_text(document, converted ?: bytes, len, err) < 0)
        return -1;
    document->root = json_of(&document->text);
    document->budget = BUDGET_BASE + BUDGET_PER_BYTE * (int64_t)document->text.len;
    return check_version(document->root, err);
}

void document_free(struct document *document)
{
    buf_free(&document->text);
    map_free_with_values(&document->members);
}

bool document_spend(struct document *document, struct json value)
{
    document->budget -= COST_VISIT + (int64_t)value.len;
    return document->budget >= 0;
}

static void index_member(struct document *document, ptrdiff_t place, const char *name,
                         struct json value)
{
    scoped_free char *key = xprintf("%td/%s", place, name);

    if (!map_get(&document->members, key))
        map_put(&document->members, key, xnew(struct json, value.text, value.len));
}

/* Scanning for each of thousands of schemas would take the square of the document's size. */
static struct json member_of(struct document *document, struct json container, const char *name)
{
    ptrdiff_t place = container.text - document->root.text;
    scoped_free char *indexed = xprintf("%td", place);
    scoped_free char *key = xprintf("%td/%s", place, name);
    size_t count = 0;

    if (!map_get(&document->members, indexed) && document_spend(document, container)) {
        map_put(&document->members, indexed, xalloc(1));
        json_each_member (own, value, container) {
            scoped_free char *text = json_strdup(own);
            index_member(document, place, text, value);
        }
        json_each (item, container) {
            scoped_free char *text = xprintf("%zu", count++);
            index_member(document, place, text, item);
        }
    }
    const struct json *found = map_get(&document->members, key);
    return found ? *found : (struct json){0};
}

struct json document_follow(struct document *document, struct json reference, struct error *err)
{
    scoped_free char *pointer = json_strdup(reference);
    bool is_local = pointer && strncmp(pointer, "#/", 2) == 0;
    struct json target = is_local ? document->root : (struct json){0};

    for (char *rest = is_local ? pointer + 2 : NULL; rest && target.text;) {
        scoped_free char *name = schema_pointer_name(strsep(&rest, "/"));
        target = member_of(document, target, name);
    }
    if (!target.text)
        error_set(err, ERR_INVALID, "invalid_field", "the reference %.*s %s",
                  reference.len < 200 ? (int)reference.len : 200, reference.text ?: "",
                  is_local ? "points to nothing"
                           : "leaves the document; bundle the files into one");
    return target;
}

struct json document_resolve(struct document *document, struct json value, struct error *err)
{
    for (int i = 0; i < MAX_CHAIN && document_spend(document, value); i++) {
        struct json reference = json_get(value, "$ref");
        if (!reference.text)
            return value;
        value = document_follow(document, reference, err);
        if (!value.text)
            return value;
    }
    error_set(err, ERR_INVALID, "invalid_field", "a chain of references does not end");
    return (struct json){0};
}

bool document_flag(struct json value, bool fallback)
{
    char word[8];

    if (json_type(value) != JSON_STRING)
        return json_type(value) == JSON_BOOL ? json_true(value) : fallback;
    json_copy(value, word, sizeof(word));
    return strcasecmp(word, "yes") == 0 || strcasecmp(word, "on") == 0 ||
           strcasecmp(word, "true") == 0;
}

void document_add_brief(struct buf *out, struct json text, size_t limit)
{
    scoped_free char *whole = json_strdup(text);
    size_t start = out->len;

    for (const char *at = whole ?: ""; *at;) {
        size_t gap = strspn(at, " \t\r\n"), len = strcspn(at + gap, " \t\r\n");
        const char *newline = memchr(at, '\n', gap);
        bool began = out->len > start;
        if (!len || (began && newline && memrchr(at, '\n', gap) != newline))
            return;
        buf_puts(out, began ? " " : "");
        at += gap;
        if (out->len - start + len > limit) {
            /* Some languages put no spaces between words. */
            size_t room =
                len > limit / 4 && out->len - start < limit ? limit + start - out->len : 0;
            while (room && ((unsigned char)at[room] & 0xC0) == 0x80)
                room--;
            buf_printf(out, "%.*s...", (int)room, at);
            return;
        }
        buf_add(out, at, len);
        at += len;
    }
}
