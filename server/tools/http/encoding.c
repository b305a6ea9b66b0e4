#include "server/tools/http/encoding.h"

#include "base/base64.h"
#include "base/crypto.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"

#include <ctype.h>
#include <string.h>

#define MAX_URL (64 * KIB)
#define MAX_HEADER (8 * KIB)
#define MAX_BODY (32 * MIB)
#define BOUNDARY_LEN 48

/* The query, or the fields of a body. */
struct fields {
    struct buf text;
    size_t limit;
    /* By name, the placement that may send it, so that no argument poses as another. */
    struct map owners;
};

struct encoder {
    const struct route *route;
    struct encoded_request *request;
    struct fields query, body;
    char boundary[DIGEST_SIZE];
    struct error *err;
};

static int refuse(struct encoder *encoder, const struct placement *placement, const char *why)
{
    return error_field(encoder->err, "invalid_arguments", NULL, placement->argument, "%s", why);
}

static void add_escaped(struct buf *out, const char *text, size_t len)
{
    static const char digits[] = "0123456789ABCDEF";

    for (size_t i = 0; i < len; i++) {
        unsigned char byte = (unsigned char)text[i];
        if (isalnum(byte) || (byte && strchr("-._~", byte)))
            buf_putc(out, (char)byte);
        else
            buf_add(out, (char[]){'%', digits[byte >> 4], digits[byte & 15]}, 3);
    }
}

static bool has_control(const struct buf *text)
{
    for (size_t i = 0; i < text->len; i++)
        if (iscntrl((unsigned char)text->data[i]))
            return true;
    return false;
}

/* A string's content, or else JSON. `7.0` is `7`, as it is to a schema. */
static void add_text(struct buf *out, struct json value)
{
    if (json_type(value) == JSON_STRING)
        json_decode(value, out);
    else if (json_type(value) == JSON_NUMBER && value.len > 2 &&
             memcmp(value.text + value.len - 2, ".0", 2) == 0)
        buf_add(out, value.text, value.len - 2);
    else
        json_minify(out, value);
}

static void add_item(struct buf *out, struct json value, bool escaped)
{
    scoped_buf struct buf text = {0};

    add_text(escaped ? &text : out, value);
    add_escaped(out, text.data, text.len);
}

/* The value as one piece of text: a container's parts are joined, unless its style is JSON. */
static void add_joined(struct buf *out, struct json value, enum argument_style style, bool escaped)
{
    const char *between = style == STYLE_SPACE  ? (escaped ? "%20" : " ")
                          : style == STYLE_PIPE ? (escaped ? "%7C" : "|")
                                                : ",";
    const char *separator = "";
    scoped_buf struct buf text = {0};

    if (style == STYLE_JSON) {
        json_minify(escaped ? &text : out, value);
        add_escaped(out, text.data, text.len);
        return;
    }
    if (json_type(value) < JSON_ARRAY)
        add_item(out, value, escaped);
    json_each (item, value) {
        buf_puts(out, separator);
        add_item(out, item, escaped);
        separator = between;
    }
    json_each_member (key, item, value) {
        buf_puts(out, separator);
        add_item(out, key, escaped);
        buf_puts(out, between);
        add_item(out, item, escaped);
        separator = between;
    }
}

static int claim(struct encoder *encoder, struct fields *fields, const char *name,
                 const struct placement *placement)
{
    const void *owner = map_get(&fields->owners, name);

    if (owner && owner != placement)
        return error_field(encoder->err, "invalid_arguments", NULL, placement->argument,
                           "\"%.100s\" is not for this argument to set", name);
    map_put(&fields->owners, name, (void *)placement);
    return 0;
}

static int add_pair(struct encoder *encoder, struct fields *fields, const char *name,
                    struct json value, const struct placement *placement)
{
    if (fields->text.len > fields->limit)
        return refuse(encoder, placement, "makes the request too large");
    if (claim(encoder, fields, name, placement) < 0)
        return -1;
    buf_puts(&fields->text, fields->text.len ? "&" : "");
    add_escaped(&fields->text, name, strlen(name));
    buf_putc(&fields->text, '=');
    add_joined(&fields->text, value, placement->style, true);
    return 0;
}

static int add_pairs(struct encoder *encoder, struct fields *fields, const char *name,
                     struct json value, const struct placement *placement)
{
    enum argument_style style = placement->style;
    bool joined = style != STYLE_REPEAT && style != STYLE_BRACKETS && style != STYLE_SPREAD;
    size_t index = 0;

    if (!json_present(value))
        return 0;
    if (strlen(name) > MAX_HEADER)
        return refuse(encoder, placement, "has a name that is too long");
    if (joined || json_type(value) < JSON_ARRAY)
        return add_pair(encoder, fields, name, value, placement);
    json_each (item, value) {
        bool numbered = style == STYLE_BRACKETS || json_type(item) >= JSON_ARRAY;
        scoped_free char *inner = numbered ? xprintf("%s[%zu]", name, index++) : xstrdup(name);
        if (add_pairs(encoder, fields, inner, item, placement) < 0)
            return -1;
    }
    json_each_member (key, item, value) {
        scoped_free char *own = json_strdup(key);
        bool spread = style == STYLE_SPREAD && name == placement->name;
        scoped_free char *inner = spread ? xstrdup(own) : xprintf("%s[%s]", name, own);
        if (add_pairs(encoder, fields, inner, item, placement) < 0)
            return -1;
    }
    return 0;
}

/* Text, or {"text"} or {"body_base64"}, which is how a tool returns bytes. */
static int add_content(struct encoder *encoder, struct buf *out, struct json value,
                       const struct placement *placement)
{
    struct json text = json_type(value) == JSON_STRING ? value : json_get(value, "text");
    scoped_free char *encoded = json_strdup(json_get(value, "body_base64"));

    if (json_type(text) == JSON_STRING)
        json_decode(text, out);
    else if (!encoded || !base64_decode(out, encoded, strlen(encoded)))
        return refuse(encoder, placement,
                      "expected text, or a dict with \"text\" or a valid \"body_base64\"");
    return 0;
}

/* As browsers write a name in Content-Disposition. */
static void add_quoted(struct buf *out, const char *label, const char *name)
{
    buf_printf(out, "; %s=\"", label);
    for (; *name; name++) {
        if (*name == '"' || *name == '\\' || iscntrl((unsigned char)*name))
            add_escaped(out, name, 1);
        else
            buf_putc(out, *name);
    }
    buf_putc(out, '"');
}

static int add_part(struct encoder *encoder, struct json value, const struct placement *placement)
{
    struct buf *out = &encoder->body.text;
    scoped_buf struct buf type = {0};

    if (out->len > MAX_BODY)
        return refuse(encoder, placement, "makes the request too large");
    buf_printf(out, "--%s\r\nContent-Disposition: form-data", encoder->boundary);
    add_quoted(out, "name", placement->name);
    if (placement->in == IN_FILE) {
        scoped_free char *filename = json_strdup(json_get(value, "filename"));
        add_quoted(out, "filename", filename ?: placement->name);
        json_decode(json_get(value, "content_type"), &type);
        if (has_control(&type))
            return refuse(encoder, placement, "its content_type holds a control character");
        buf_printf(out, "\r\nContent-Type: %s\r\n\r\n",
                   type.len ? type.data : "application/octet-stream");
        if (add_content(encoder, out, value, placement) < 0)
            return -1;
    } else if (placement->style == STYLE_JSON || json_type(value) == JSON_OBJECT) {
        buf_puts(out, "\r\nContent-Type: application/json\r\n\r\n");
        json_minify(out, value);
    } else {
        buf_puts(out, "\r\n\r\n");
        add_joined(out, value, placement->style, false);
    }
    buf_puts(out, "\r\n");
    return 0;
}

static int add_field(struct encoder *encoder, struct json value, const struct placement *placement)
{
    if (claim(encoder, &encoder->body, placement->name, placement) < 0)
        return -1;
    if (encoder->route->body == BODY_JSON) {
        json_put(&encoder->body.text, placement->name, value);
        return 0;
    }
    if (encoder->route->body == BODY_FORM)
        return add_pairs(encoder, &encoder->body, placement->name, value, placement);
    if (json_type(value) != JSON_ARRAY || placement->style != STYLE_REPEAT)
        return json_present(value) ? add_part(encoder, value, placement) : 0;
    json_each (item, value)
        if (json_present(item) && add_part(encoder, item, placement) < 0)
            return -1;
    return 0;
}

static int add_whole_body(struct encoder *encoder, struct json value,
                          const struct placement *placement)
{
    struct placement field = *placement;

    if (encoder->route->body == BODY_JSON) {
        json_put(&encoder->body.text, NULL, value);
        return 0;
    }
    if (!json_present(value))
        return 0;
    if (encoder->route->body == BODY_RAW)
        return add_content(encoder, &encoder->body.text, value, placement);
    if (json_type(value) != JSON_OBJECT)
        return refuse(encoder, placement, "expected a dict of the form's fields");
    json_each_member (key, item, value) {
        scoped_free char *name = json_strdup(key);
        field.name = name;
        if (add_field(encoder, item, &field) < 0)
            return -1;
    }
    return 0;
}

static int add_header(struct encoder *encoder, struct json value, const struct placement *placement)
{
    struct encoded_request *request = encoder->request;
    scoped_buf struct buf text = {0};

    if (!json_present(value))
        return 0;
    add_joined(&text, value, placement->style, false);
    if (has_control(&text) || text.len > MAX_HEADER)
        return refuse(encoder, placement, "a header holds no control character, and at most 8 KiB");
    /* To libcurl "Name;" is an empty header, and "Name:" is none. */
    *array_push(request->headers, request->header_count) =
        buf_str(&text)[strspn(buf_str(&text), " ")] ? xprintf("%s: %s", placement->name, text.data)
                                                    : xprintf("%s;", placement->name);
    return 0;
}

static int add_argument(struct encoder *encoder, struct json value,
                        const struct placement *placement)
{
    switch (placement->in) {
    case IN_PATH:
        return 0;
    case IN_QUERY:
        return add_pairs(encoder, &encoder->query, placement->name, value, placement);
    case IN_HEADER:
        return add_header(encoder, value, placement);
    case IN_BODY:
        return add_whole_body(encoder, value, placement);
    default:
        return add_field(encoder, value, placement);
    }
}

/* Whether a server could read one of the path's segments as "this folder" or "the one above". */
static bool has_dot_segment(const char *path)
{
    for (const char *at = path;; at++) {
        size_t dots = strspn(at, ".");
        if (dots && dots <= 2 && strchr("/\\;", at[dots]))
            return true;
        at += strcspn(at, "/\\");
        if (!*at)
            return false;
    }
}

/* Many servers decode "%2F" before they route, so escaping a slash does not keep it in place. */
static int check_segment(struct encoder *encoder, struct json value,
                         const struct placement *placement)
{
    scoped_buf struct buf text = {0};

    add_joined(&text, value, placement->style, false);
    if (!text.len || has_control(&text))
        return refuse(encoder, placement,
                      "is part of a path, so it may not be empty or hold a control character");
    if (!placement->slashes && strpbrk(text.data, "/\\"))
        return refuse(encoder, placement, "is part of a path, so it may not hold a slash");
    if (has_dot_segment(text.data))
        return refuse(encoder, placement, "is part of a path, so it may not be \".\" or \"..\"");
    return 0;
}

static int fill_url(struct encoder *encoder, struct json arguments)
{
    const char *url = encoder->route->url, *query = strchrnul(url, '?');
    struct buf *out = &encoder->request->url;

    for (const char *at = url; *at; at++) {
        scoped_free char *name = route_placeholder(at);
        if (!name) {
            buf_putc(out, *at);
            continue;
        }
        const struct placement *placement = route_find(encoder->route, name);
        struct json value = json_get(arguments, name);
        if (!json_present(value))
            return refuse(encoder, placement, "is required");
        if (value.len > MAX_URL)
            return refuse(encoder, placement, "makes the request too large");
        if (at < query && check_segment(encoder, value, placement) < 0)
            return -1;
        add_joined(out, value, placement->style, true);
        at += strlen(name) + 1;
    }
    return 0;
}

/* The names that the URL and the placements have are theirs, even in a call that omits them. */
static void reserve_names(struct encoder *encoder)
{
    const struct route *route = encoder->route;
    const char *query = strchr(route->url, '?');
    scoped_free char *fixed = xstrdup(query ? query + 1 : "");

    for (size_t i = 0; i < route->count; i++) {
        struct placement *placement = &route->placements[i];
        if (placement->in == IN_QUERY)
            map_put(&encoder->query.owners, placement->name, placement);
        else if (placement->in == IN_FIELD || placement->in == IN_FILE)
            map_put(&encoder->body.owners, placement->name, placement);
    }
    for (char *rest = query ? fixed : NULL, *pair; (pair = strsep(&rest, "&"));)
        map_put(&encoder->query.owners, strsep(&pair, "="), encoder);
}

static bool body_has_fields(const struct route *route)
{
    for (size_t i = 0; i < route->count; i++)
        if (route->placements[i].in == IN_BODY)
            return false;
    return route->body != BODY_NONE && route->body != BODY_RAW;
}

static int add_arguments(struct encoder *encoder, struct json arguments)
{
    const struct route *route = encoder->route;
    bool has_fields = body_has_fields(route), is_object = has_fields && route->body == BODY_JSON;
    /* One each, since a placement's address is what tells the owners of names apart. */
    scoped_free struct placement *usual = xalloc((json_count(arguments) + 1) * sizeof(*usual));
    struct placement *next = usual;

    if (is_object)
        json_open(&encoder->body.text, NULL, '{');
    json_each_member (key, value, arguments) {
        scoped_free char *name = json_strdup(key);
        const struct placement *own = route_find(route, name);
        *next = (struct placement){name, name, has_fields ? IN_FIELD : IN_QUERY};
        if (add_argument(encoder, value, own ?: next++) < 0)
            return -1;
    }
    if (is_object)
        json_close(&encoder->body.text, '}');
    return 0;
}

static int encode(struct encoder *encoder, struct json arguments)
{
    static const char *const types[] = {
        [BODY_JSON] = "application/json",
        [BODY_FORM] = "application/x-www-form-urlencoded",
        [BODY_MULTIPART] = "multipart/form-data; boundary=",
        [BODY_RAW] = "application/octet-stream",
    };
    struct encoded_request *request = encoder->request;
    enum body_kind kind = encoder->route->body;

    /* No content holds its own digest, and a resent write is the same to the byte. */
    if (kind == BODY_MULTIPART)
        sha256_hex(arguments.text, arguments.len, encoder->boundary);
    encoder->boundary[BOUNDARY_LEN] = '\0';
    reserve_names(encoder);
    if (fill_url(encoder, arguments) < 0)
        return -1;
    if (kind == BODY_JSON && !encoder->route->count)
        buf_add(&encoder->body.text, arguments.text, arguments.len);
    else if (add_arguments(encoder, arguments) < 0)
        return -1;
    if (encoder->query.text.len)
        buf_printf(&request->url, "%c%s", strchr(encoder->route->url, '?') ? '&' : '?',
                   encoder->query.text.data);
    if (request->url.len > MAX_URL)
        return error_field(encoder->err, "invalid_arguments", NULL, "arguments",
                           "make a URL of more than 64 KiB");
    if (kind == BODY_MULTIPART)
        buf_printf(&encoder->body.text, "--%s--\r\n", encoder->boundary);
    if (encoder->body.text.len || kind == BODY_FORM)
        request->content_type = xprintf("%s%s", types[kind], encoder->boundary);
    return 0;
}

int request_encode(struct encoded_request *request, const struct route *route,
                   struct json arguments, struct error *err)
{
    struct encoder encoder = {route, request, {.limit = MAX_URL}, {.limit = MAX_BODY}, .err = err};
    int status = encode(&encoder, arguments);

    request->body = encoder.body.text;
    buf_free(&encoder.query.text);
    map_free(&encoder.query.owners);
    map_free(&encoder.body.owners);
    return status;
}

void encoded_request_free(struct encoded_request *request)
{
    for (size_t i = 0; i < request->header_count; i++)
        free(request->headers[i]);
    free(request->headers);
    free(request->content_type);
    buf_free(&request->url);
    buf_free(&request->body);
}
