#include "server/tools/openapi/yaml.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"

#include <ctype.h>
#include <string.h>
#include <yaml.h>

struct reader {
    yaml_parser_t parser;
    yaml_event_t event;
    const char *text;
    struct map anchors; /* Each one's JSON text. */
    size_t copied;
    int depth;
    struct error *err;
};

static int read_node(struct reader *reader, struct buf *out);

static int fail_at(struct reader *reader, yaml_mark_t mark, const char *why)
{
    return error_set(reader->err, ERR_INVALID, "invalid_field", "line %zu, column %zu: %s",
                     mark.line + 1, mark.column + 1, why);
}

static int fail(struct reader *reader, const char *why)
{
    return fail_at(reader, reader->event.start_mark, why);
}

static int advance(struct reader *reader)
{
    const yaml_parser_t *parser = &reader->parser;

    yaml_event_delete(&reader->event);
    if (yaml_parser_parse(&reader->parser, &reader->event))
        return 0;
    yaml_mark_t mark = parser->problem_mark;
    /* A fault of the encoding comes with an offset alone. */
    for (size_t i = 0; parser->error == YAML_READER_ERROR && i < parser->problem_offset; i++) {
        mark.line += reader->text[i] == '\n';
        mark.column = reader->text[i] == '\n' ? 0 : mark.column + 1;
    }
    if (parser->problem && strstr(parser->problem, "cannot start any token"))
        return fail_at(reader, mark, "not valid YAML: nothing starts with a tab, ` or @");
    scoped_free char *why = xprintf("not valid YAML: %s%s%s", parser->problem ?: "out of memory",
                                    parser->context ? " " : "", parser->context ?: "");
    return fail_at(reader, mark, why);
}

static int count_copy(struct reader *reader, size_t len)
{
    reader->copied += len + 1;
    return reader->copied <= YAML_MAX_COPIED
               ? 0
               : fail(reader, "anchors and aliases copy more than 16 MiB");
}

/* Writes nothing unless it is a decimal number. YAML also allows "+1", ".5" and "5.". */
static bool put_number(struct buf *out, const char *text)
{
    scoped_buf struct buf number = {0};
    const char *digits = text + (*text == '+' || *text == '-');
    struct json value;

    if (!isdigit((unsigned char)digits[*digits == '.']))
        return false;
    buf_printf(&number, "%s%s", *text == '-' ? "-" : "", *digits == '.' ? "0" : "");
    for (; *digits; digits++) {
        buf_putc(&number, *digits);
        if (*digits == '.' && !isdigit((unsigned char)digits[1]))
            buf_putc(&number, '0');
    }
    if (json_parse(number.data, number.len, &value, IGNORE_ERROR) < 0)
        return false;
    json_put(out, NULL, value);
    return true;
}

static void put_scalar(struct buf *out, const yaml_event_t *event)
{
    const char *text = (const char *)event->data.scalar.value;
    const char *tag = (const char *)event->data.scalar.tag;
    bool typed =
        tag ? text_is_among(tag, FIELDS(YAML_NULL_TAG, YAML_BOOL_TAG, YAML_INT_TAG, YAML_FLOAT_TAG))
            : event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;

    if (typed && text_is_among(text, FIELDS("", "~", "null", "Null", "NULL")))
        json_put_null(out, NULL);
    else if (typed &&
             text_is_among(text, FIELDS("true", "True", "TRUE", "false", "False", "FALSE")))
        json_put_bool(out, NULL, tolower((unsigned char)*text) == 't');
    else if (!typed || !put_number(out, text))
        json_put_text(out, NULL, text, event->data.scalar.length);
}

static int read_sequence(struct reader *reader, struct buf *out)
{
    json_open(out, NULL, '[');
    while (advance(reader) == 0) {
        if (reader->event.type == YAML_SEQUENCE_END_EVENT) {
            json_close(out, ']');
            return 0;
        }
        if (read_node(reader, out) < 0)
            break;
    }
    return -1;
}

/* Adds the members of a merge key's mapping, or of each in its list, that are not yet `seen`. */
static int merge(struct reader *reader, struct buf *out, struct json source, struct map *seen)
{
    if (json_type(source) < JSON_ARRAY)
        return fail(reader, "<< takes a mapping, or a list of them");
    json_each (item, source) {
        if (json_type(item) != JSON_OBJECT)
            return fail(reader, "<< takes a mapping, or a list of them");
        merge(reader, out, item, seen);
    }
    json_each_member (key, value, source) {
        scoped_free char *name = json_strdup(key);
        if (map_count_up(seen, name) == 1)
            json_put(out, name, value);
    }
    return 0;
}

/* A key is a name whatever it looks like, as `200` is among an operation's responses. */
static char *read_key(struct reader *reader)
{
    const yaml_event_t *event = &reader->event;
    scoped_buf struct buf key = {0};
    bool is_scalar = event->type == YAML_SCALAR_EVENT;

    if ((!is_scalar || event->data.scalar.anchor) && read_node(reader, &key) < 0)
        return NULL;
    if (is_scalar)
        return xstrdup((const char *)event->data.scalar.value);
    if (json_type(json_of(&key)) < JSON_ARRAY)
        return json_strdup(json_of(&key)) ?: buf_take(&key);
    fail(reader, "a key must be a name");
    return NULL;
}

static int read_mapping(struct reader *reader, struct buf *out)
{
    scoped_map struct map seen = {0};
    scoped_buf struct buf merged = {0};

    json_open(out, NULL, '{');
    json_open(&merged, NULL, '[');
    while (advance(reader) == 0) {
        const yaml_event_t *event = &reader->event;
        if (event->type == YAML_MAPPING_END_EVENT) {
            json_close(&merged, ']');
            json_each (source, json_of(&merged))
                if (merge(reader, out, source, &seen) < 0)
                    return -1;
            json_close(out, '}');
            return 0;
        }
        bool plain = event->type == YAML_SCALAR_EVENT && event->data.scalar.plain_implicit;
        scoped_free char *name = read_key(reader);
        if (!name)
            break;
        bool merges = plain && strcmp(name, "<<") == 0;
        if (!merges && map_count_up(&seen, name) > 1) {
            scoped_free char *why = xprintf("the key \"%.100s\" appears twice", name);
            return fail(reader, why);
        }
        if (!merges) {
            scoped_buf struct buf key = {0};
            json_put_str(&key, NULL, name);
            json_put_key(out, json_of(&key));
        }
        if (advance(reader) < 0 || read_node(reader, merges ? &merged : out) < 0)
            break;
    }
    return -1;
}

static int read_alias(struct reader *reader, struct buf *out)
{
    const char *text = map_get(&reader->anchors, (const char *)reader->event.data.alias.anchor);

    if (!text)
        return fail(reader, "this alias has no anchor before it, or is inside its own");
    struct json value = {text, strlen(text)};
    if (count_copy(reader, value.len) < 0)
        return -1;
    json_put(out, NULL, value);
    return 0;
}

static int keep_anchor(struct reader *reader, const char *name, const struct buf *out, size_t start)
{
    start += out->data[start] == ',';
    if (count_copy(reader, out->len - start) < 0)
        return -1;
    free(map_get(&reader->anchors, name));
    map_put(&reader->anchors, name, xmemdup(out->data + start, out->len - start));
    return 0;
}

/* From the event that starts the node to the one that ends it. */
static int read_node(struct reader *reader, struct buf *out)
{
    const yaml_event_t *event = &reader->event;
    yaml_event_type_t type = event->type;

    if (type == YAML_ALIAS_EVENT)
        return read_alias(reader, out);
    const yaml_char_t *given = type == YAML_SCALAR_EVENT ? event->data.scalar.anchor
                               : type == YAML_SEQUENCE_START_EVENT
                                   ? event->data.sequence_start.anchor
                                   : event->data.mapping_start.anchor;
    scoped_free char *anchor = given ? xstrdup((const char *)given) : NULL;
    size_t start = out->len;
    int status = 0;

    if (type == YAML_SCALAR_EVENT) {
        put_scalar(out, event);
    } else if (reader->depth == JSON_MAX_DEPTH) {
        status = fail(reader, "nests deeper than 128 levels");
    } else {
        reader->depth++;
        status = (type == YAML_SEQUENCE_START_EVENT ? read_sequence : read_mapping)(reader, out);
        reader->depth--;
    }
    return status == 0 && anchor ? keep_anchor(reader, anchor, out, start) : status;
}

/* An empty document, as after a closing "---", is passed over. */
static int read_stream(struct reader *reader, struct buf *out)
{
    while (advance(reader) == 0) {
        const yaml_event_t *event = &reader->event;
        if (event->type == YAML_STREAM_END_EVENT)
            return out->len ? 0 : fail(reader, "is empty");
        if (event->type == YAML_STREAM_START_EVENT || event->type == YAML_DOCUMENT_START_EVENT ||
            event->type == YAML_DOCUMENT_END_EVENT ||
            (event->type == YAML_SCALAR_EVENT && !event->data.scalar.length))
            continue;
        if (out->len)
            return fail(reader, "a second document begins; give one alone");
        if (read_node(reader, out) < 0)
            break;
    }
    return -1;
}

/* libyaml compares each with all the others, and copies its prefix for every use. */
static bool has_tag_directive(const char *text, size_t len)
{
    const char *end = text + len;

    for (const char *at = text; (at = memmem(at, (size_t)(end - at), "%TAG", strlen("%TAG"))); at++)
        if (at == text || !(isprint((unsigned char)at[-1]) || at[-1] == '\t'))
            return true;
    return false;
}

int yaml_to_json(struct buf *out, const char *text, size_t len, struct error *err)
{
    struct reader reader = {.text = text, .err = err};
    struct json whole;

    if (has_tag_directive(text, len))
        return error_set(err, ERR_INVALID, "invalid_field", "has a %%TAG directive; remove it");
    if (!yaml_parser_initialize(&reader.parser))
        abort();
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text, len);
    int status = read_stream(&reader, out);
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    map_free_with_values(&reader.anchors);
    if (status == 0 && json_parse(out->data, out->len, &whole, IGNORE_ERROR) < 0)
        return error_set(err, ERR_INVALID, "invalid_field",
                         "nests deeper than 128 levels, once its aliases are followed");
    return status;
}
