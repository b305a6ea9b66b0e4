#include "server/tools/openapi/arguments.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/tools/http/route.h"
#include "server/tools/mcp/shapes.h"

#include <ctype.h>
#include <string.h>

#define MAX_ARGUMENTS 1024
#define MAX_PATH 2048
#define MAX_FILE_DEPTH 2

#define FILE_FORMS "text, or a dict of filename, content_type, and text or body_base64"
#define FILE_SCHEMA                                                                     \
    "{\"type\":[\"string\",\"object\",\"array\"],\"description\":\"A file: " FILE_FORMS \
    ". A list sends several.\"}"
#define RAW_SCHEMA \
    "{\"type\":[\"string\",\"object\"],\"description\":\"Text, or a dict with body_base64.\"}"

struct parameter {
    char *name;
    struct json in, whole;
};

struct parameters {
    struct parameter *items;
    size_t count;
};

/* One argument, before it has a Python name. */
struct argument {
    const char *name, *in;
    const char *style; /* Or NULL. */
    bool required;
    const struct sources *sources;
    struct json schema; /* In place of `sources`. */
    struct json description;
};

static int refuse(struct arguments *arguments, const char *format, const char *subject)
{
    scoped_free char *why = xprintf(format, subject);

    return error_set(arguments->err, ERR_INVALID, "invalid_field", "%s", why);
}

/* `page[size]` is page_size. A name that is taken gets its place in front, as in body_id. */
static char *python_name(struct arguments *arguments, const struct argument *argument)
{
    scoped_buf struct buf words = {0};
    bool apart = false;

    for (const char *at = argument->name; *at; at++) {
        bool is_word = isalnum((unsigned char)*at) || *at == '_';
        if (is_word)
            buf_printf(&words, "%s%c", apart && words.len ? "_" : "", *at);
        apart = !is_word;
    }
    bool in_body = strcmp(argument->in, "field") == 0 || strcmp(argument->in, "file") == 0;
    char *name = mcp_python_name("", words.len ? words.data : "value");
    for (int tries = 1; map_count_up(&arguments->names, name) > 1; tries++) {
        scoped_free char *prefix = tries == 1
                                       ? xprintf("%s_", in_body ? "body" : argument->in)
                                       : xprintf("%s%d_", in_body ? "body" : argument->in, tries);
        document_spend(arguments->schemas->document, (struct json){0});
        free(name);
        name = mcp_python_name(prefix, buf_str(&words));
    }
    return name;
}

/* Returns the Python name, for the caller to free. */
static char *add_argument(struct arguments *arguments, const struct argument *argument)
{
    char *name = python_name(arguments, argument);
    struct buf *out = &arguments->placements;

    json_open(out, name, '{');
    json_put_str(out, "in", argument->in);
    json_put_str(out, "name", argument->name);
    json_put_str(out, "style", argument->style);
    json_close(out, '}');
    if (argument->required)
        json_put_str(&arguments->required, NULL, name);
    if (argument->schema.text) {
        json_put(&arguments->properties, name, argument->schema);
    } else if (schemas_put(arguments->schemas, &arguments->properties, name, argument->sources,
                           argument->description, arguments->err) < 0) {
        free(name);
        return NULL;
    }
    return name;
}

static int add(struct arguments *arguments, const struct argument *argument)
{
    scoped_free char *name = add_argument(arguments, argument);

    return name ? 0 : -1;
}

/* Of a parameter in the query, or of a form's field. NULL is the usual one. */
static const char *style_of(struct json settings)
{
    struct json style = json_get(settings, "style");
    bool is_form = !json_present(style) || json_is(style, "form");

    if (json_is(style, "deepObject"))
        return "brackets";
    if (document_flag(json_get(settings, "explode"), is_form))
        return NULL;
    return json_is(style, "spaceDelimited")  ? "space"
           : json_is(style, "pipeDelimited") ? "pipe"
                                             : "comma";
}

static struct json first_member(struct json object)
{
    struct json key = {0}, value = {0};

    return json_next(object, &key, &value) ? value : (struct json){0};
}

static char *add_parameter(struct arguments *arguments, const char *name, const char *in,
                           struct json parameter)
{
    struct json media = first_member(json_get(parameter, "content"));
    struct json schema = json_get(media.text ? media : parameter, "schema");
    bool in_query = strcmp(in, "query") == 0;
    struct argument argument = {
        name,
        in,
        media.text ? "json"
        : in_query ? style_of(parameter)
                   : NULL,
        strcmp(in, "path") == 0 || document_flag(json_get(parameter, "required"), false),
        ONE_SOURCE(schema),
        .description = json_get(parameter, "description"),
    };

    if (in_query && !argument.style) {
        scoped_merged struct merged merged = {0};
        merged_read(&merged, arguments->schemas->document, argument.sources, IGNORE_ERROR);
        argument.style = merged_has_type(&merged, "object") || merged.count ? "spread" : NULL;
    }
    return add_argument(arguments, &argument);
}

static const struct parameter *find(const struct parameters *parameters, const char *name,
                                    struct json in)
{
    for (size_t i = 0; i < parameters->count; i++) {
        const struct parameter *parameter = &parameters->items[i];
        if (json_same(parameter->in, in) &&
            (json_is(in, "header") ? strcasecmp : strcmp)(parameter->name, name) == 0)
            return parameter;
    }
    return NULL;
}

/* One that is already there wins. */
static int collect(struct arguments *arguments, struct parameters *parameters, struct json list)
{
    json_each (given, list) {
        struct json whole = document_resolve(arguments->schemas->document, given, arguments->err);
        if (!whole.text)
            return -1;
        scoped_free char *name = json_strdup(json_get(whole, "name"));
        struct json in = json_get(whole, "in");
        if (!name || choice_index(in, FIELDS("path", "query", "header", "cookie")) < 0)
            return refuse(arguments, "a parameter lacks a valid %s", name ? "\"in\"" : "name");
        if (parameters->count == MAX_ARGUMENTS)
            return refuse(arguments, "it has more than %s parameters", "1024");
        if (!find(parameters, name, in))
            *array_push(parameters->items, parameters->count) =
                (struct parameter){xstrdup(name), in, whole};
    }
    return 0;
}

static void free_parameters(struct parameters *parameters)
{
    for (size_t i = 0; i < parameters->count; i++)
        free(parameters->items[i].name);
    free(parameters->items);
}

/* A placeholder that no parameter describes takes any value. */
static int read_path(struct arguments *arguments, const struct parameters *parameters,
                     const char *path, struct buf *out)
{
    __attribute__((cleanup(map_free_with_values))) struct map names = {0};

    if (strlen(path) > MAX_PATH)
        return refuse(arguments, "its path %s", "has more than 2048 bytes");
    if (*path != '/' || strstr(path, "/../") || strstr(path, "/./"))
        return refuse(arguments, "its path %s", "does not start with a slash, or has \"..\"");
    for (const char *at = path; *at && *at != '#'; at++) {
        const char *end = *at == '{' ? strchr(at, '}') : NULL;
        if (!end) {
            bool is_plain = isgraph((unsigned char)*at) && !strchr("{}\\\"<>", *at);
            buf_printf(out, is_plain ? "%c" : "%%%02X", (unsigned char)*at);
            continue;
        }
        scoped_free char *name = xmemdup(at + 1, (size_t)(end - at - 1));
        const struct parameter *known = find(parameters, name, JSON_LITERAL("\"path\""));
        struct json whole = known ? known->whole : JSON_LITERAL("{}");
        if (choice_index(json_get(whole, "style"), FIELDS("label", "matrix")) >= 0)
            return refuse(arguments, "the style of the path parameter %.100s is not supported",
                          name);
        char *argument = map_get(&names, name) ?: add_parameter(arguments, name, "path", whole);
        if (!argument)
            return -1;
        map_put(&names, name, argument);
        buf_printf(out, "{%s}", argument);
        at = end;
    }
    return 0;
}

static bool is_fixed(const struct fixed_parts *fixed, const struct parameter *parameter)
{
    size_t len = strlen(parameter->name);

    /* OpenAPI says to ignore these two. */
    if (json_is(parameter->in, "header"))
        return !route_may_set_header(fixed->headers, parameter->name) ||
               strcasecmp(parameter->name, "Accept") == 0 ||
               strcasecmp(parameter->name, "Authorization") == 0;
    if (json_is(parameter->in, "cookie"))
        return !route_may_set_header(fixed->headers, "Cookie");
    for (const char *at = fixed->query; at && *at; at = strchr(at + 1, '&'))
        if (strncmp(at + 1, parameter->name, len) == 0 && at[len + 1] == '=')
            return true;
    return false;
}

static int read_parameters(struct arguments *arguments, const struct operation *operation,
                           struct buf *path)
{
    __attribute__((cleanup(free_parameters))) struct parameters parameters = {0};

    if (collect(arguments, &parameters, json_get(operation->own, "parameters")) < 0 ||
        collect(arguments, &parameters, json_get(operation->item, "parameters")) < 0 ||
        read_path(arguments, &parameters, operation->path, path) < 0)
        return -1;
    for (size_t i = 0; i < parameters.count; i++) {
        const struct parameter *parameter = &parameters.items[i];
        if (json_is(parameter->in, "path") || is_fixed(arguments->fixed, parameter))
            continue;
        if (json_is(parameter->in, "cookie")) {
            if (document_flag(json_get(parameter->whole, "required"), false))
                return refuse(arguments, "it needs the cookie %.100s; configure a Cookie header",
                              parameter->name);
            continue;
        }
        scoped_free char *name =
            add_parameter(arguments, parameter->name,
                          json_is(parameter->in, "query") ? "query" : "header", parameter->whole);
        if (!name)
            return -1;
    }
    return 0;
}

static enum body_kind kind_of(const char *type)
{
    if (strcasestr(type, "json") && !strcasestr(type, "ndjson") && !strcasestr(type, "jsonl"))
        return BODY_JSON;
    if (strcasestr(type, "x-www-form-urlencoded"))
        return BODY_FORM;
    if (strcasestr(type, "multipart/form-data"))
        return BODY_MULTIPART;
    return strcmp(type, "*/*") == 0 ? BODY_JSON : BODY_RAW;
}

static bool is_file(struct document *document, const struct sources *sources, int depth)
{
    scoped_merged struct merged merged = {0};

    if (depth > MAX_FILE_DEPTH)
        return false;
    merged_read(&merged, document, sources, IGNORE_ERROR);
    json_each (option, merged.options)
        if (is_file(document, ONE_SOURCE(option), depth + 1))
            return true;
    return json_is(merged_get(&merged, "format"), "binary") || merged_has_type(&merged, "file") ||
           (merged_get(&merged, "contentMediaType").text &&
            !merged_get(&merged, "contentEncoding").text) ||
           (merged.items.count && is_file(document, &merged.items, depth + 1));
}

/* Each member of an object becomes an argument, so that a rule or an identity can name it. */
static int add_fields(struct arguments *arguments, const struct merged *body, enum body_kind kind,
                      struct json encoding, bool required)
{
    struct document *document = arguments->schemas->document;

    arguments->is_open = body->additional.count && document_flag(body->additional.list[0], true);
    for (size_t i = 0; i < body->count; i++) {
        const struct property *property = body->properties[i];
        bool file = kind == BODY_MULTIPART && is_file(document, &property->sources, 0);
        struct argument argument = {
            property->name,
            file ? "file" : "field",
            kind == BODY_FORM ? style_of(json_get(encoding, property->name)) : NULL,
            required && map_get(&body->required, property->name),
            &property->sources,
            file ? JSON_LITERAL(FILE_SCHEMA) : (struct json){0},
        };
        if (!property_is(document, property, "readOnly") && add(arguments, &argument) < 0)
            return -1;
    }
    return 0;
}

/* The media type that is simplest to send, for the caller to free; or NULL. */
static char *choose_media(struct json content, struct json *chosen)
{
    char *best = NULL;

    json_each_member (key, media, content) {
        scoped_free char *type = json_strdup(key);
        if (!best || kind_of(type) < kind_of(best) || strcmp(type, "application/json") == 0) {
            free(best);
            best = xstrdup(type);
            *chosen = media;
        }
    }
    return best;
}

static int read_body(struct arguments *arguments, struct json given, struct buf *route)
{
    static const char *const kinds[] = {"none", "json", "form", "multipart", "raw"};
    struct document *document = arguments->schemas->document;
    struct json body = document_resolve(document, given, arguments->err), media = {0};
    scoped_free char *type = choose_media(json_get(body, "content"), &media);
    enum body_kind kind = type ? kind_of(type) : BODY_NONE;
    bool required = document_flag(json_get(body, "required"), false);
    struct json schema = json_get(media, "schema");
    scoped_merged struct merged merged = {0};

    json_put_str(route, "body", kinds[kind]);
    if (!type)
        return given.text && !body.text ? -1 : 0;
    if (kind == BODY_RAW && strncasecmp(type, "multipart/", strlen("multipart/")) == 0)
        return refuse(arguments, "a body of the type %.100s is not supported", type);
    if (kind != BODY_MULTIPART && !strchr(type, '*'))
        json_put_str(route, "content_type", type);
    if (kind != BODY_RAW && merged_read(&merged, document, ONE_SOURCE(schema), arguments->err) < 0)
        return -1;
    if (merged.count && merged.count < MAX_ARGUMENTS / 2 && !merged.options.text)
        return add_fields(arguments, &merged, kind, json_get(media, "encoding"), required);
    return add(arguments,
               &(struct argument){"body", "body", NULL, required, ONE_SOURCE(schema),
                                  kind == BODY_RAW ? JSON_LITERAL(RAW_SCHEMA) : (struct json){0},
                                  json_get(body, "description")});
}

int arguments_read(struct arguments *arguments, const struct operation *operation,
                   struct operation_tool *tool)
{
    json_open(&arguments->properties, NULL, '{');
    json_open(&arguments->required, NULL, '[');
    json_open(&arguments->placements, NULL, '{');
    if (read_parameters(arguments, operation, &tool->path) < 0 ||
        read_body(arguments, json_get(operation->own, "requestBody"), &tool->route) < 0)
        return -1;
    json_close(&arguments->properties, '}');
    json_close(&arguments->required, ']');
    json_close(&arguments->placements, '}');
    json_put(&tool->route, "arguments", json_of(&arguments->placements));
    return 0;
}

void arguments_free(struct arguments *arguments)
{
    buf_free(&arguments->properties);
    buf_free(&arguments->required);
    buf_free(&arguments->placements);
    map_free(&arguments->names);
}
