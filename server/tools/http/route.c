#include "server/tools/http/route.h"

#include "base/io/endpoint.h"
#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/schema/schema.h"

#include <string.h>

#define MAX_PLACEMENTS 1024
#define NAME_BYTES "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

/* Those without a body come first. */
static const char *const methods[] = {"GET",  "HEAD", "DELETE", "OPTIONS",
                                      "POST", "PUT",  "PATCH",  NULL};
enum {
    METHOD_POST = 4
};

char *route_placeholder(const char *text)
{
    size_t len = *text == '{' ? strspn(text + 1, NAME_BYTES) : 0;

    return len && text[len + 1] == '}' ? xmemdup(text + 1, len) : NULL;
}

const struct placement *route_find(const struct route *route, const char *argument)
{
    for (size_t i = 0; i < route->count; i++)
        if (strcmp(route->placements[i].argument, argument) == 0)
            return &route->placements[i];
    return NULL;
}

bool route_reads(const struct route *route)
{
    return strcmp(route->method, "GET") == 0 || strcmp(route->method, "HEAD") == 0;
}

bool route_may_set_header(struct json headers, const char *name)
{
    json_each_member (key, unused, headers) {
        scoped_free char *configured = json_strdup(key);
        if (strcasecmp(configured, name) == 0)
            return false;
    }
    return endpoint_check_header_name(name, "", IGNORE_ERROR) == 0 &&
           strcasecmp(name, "Host") != 0 && strcasecmp(name, "Content-Type") != 0;
}

static int read_placement(struct placement *placement, struct json setting, const char *path,
                          struct error *err)
{
    const char *const *places = FIELDS("path", "query", "header", "field", "file", "body");
    const char *const *styles =
        FIELDS("repeat", "comma", "space", "pipe", "brackets", "spread", "json");
    scoped_buf struct buf spelt_out = {0};
    int in = 0, style = 0;

    if (json_type(setting) == JSON_STRING) {
        json_open(&spelt_out, NULL, '{');
        json_put(&spelt_out, "in", setting);
        json_close(&spelt_out, '}');
        setting = json_of(&spelt_out);
    }
    if (fields_check(setting, path, FIELDS("in", "name", "style", "slashes"), err) < 0 ||
        field_require(setting, path, "in", err) < 0 ||
        field_choice(setting, path, "in", places, &in, err) < 0 ||
        field_choice(setting, path, "style", styles, &style, err) < 0 ||
        field_str(setting, path, "name", &placement->name, err) < 0 ||
        field_bool(setting, path, "slashes", &placement->slashes, err) < 0)
        return -1;
    placement->in = (enum argument_place)in;
    placement->style = (enum argument_style)style;
    return 0;
}

/* Why the placement cannot be used, or NULL. */
static const char *fault_of(const struct route *route, const struct placement *placement,
                            struct json headers)
{
    scoped_free char *placeholder = xprintf("{%s}", placement->argument);

    if ((placement->in == IN_PATH) != (strstr(route->url, placeholder) != NULL))
        return "an argument is in the path if, and only if, the URL has its name in braces";
    if (placement->in == IN_HEADER && !route_may_set_header(headers, placement->name))
        return "is not a header that an argument may set";
    if (placement->in >= IN_FIELD && route->body == BODY_NONE)
        return "the request has no body; set \"body\"";
    if (placement->in == IN_FILE && route->body != BODY_MULTIPART)
        return "a file needs \"body\": \"multipart\"";
    if (placement->in == IN_FIELD && route->body == BODY_RAW)
        return "a raw body has no fields";
    for (const struct placement *other = route->placements; other < placement; other++) {
        if (strcmp(other->argument, placement->argument) == 0)
            return "appears twice";
        if (other->in >= IN_FIELD && placement->in >= IN_FIELD &&
            (other->in == IN_BODY || placement->in == IN_BODY))
            return "an argument that is the whole body leaves no room for another";
        if (other->in == IN_HEADER && placement->in == IN_HEADER &&
            strcasecmp(other->name, placement->name) == 0)
            return "another argument sets the same header";
    }
    return NULL;
}

static struct placement *add_placement(struct route *route, const char *argument)
{
    struct placement *placement = array_push(route->placements, route->count);

    *placement = (struct placement){xstrdup(argument), xstrdup(argument), IN_PATH};
    return placement;
}

static int read_placeholders(struct route *route, const char *path, struct error *err)
{
    const char *host = strstr(route->url, "//") + strlen("//");
    const char *rest = host + strcspn(host, "/?");

    for (const char *at = host; (at = strchr(at, '{')); at++) {
        scoped_free char *name = route_placeholder(at);
        if (name && at < rest)
            return error_field(err, "invalid_field", path, "url",
                               "an argument may stand in the path or the query, and no earlier");
        if (name && !route_find(route, name))
            add_placement(route, name);
    }
    return 0;
}

int route_read(struct route *route, const char *url, struct json config, const char *path,
               struct error *err)
{
    struct json settings = {0};
    int method = METHOD_POST;

    route->url = xmemdup(url, strcspn(url, "#"));
    if (field_choice(config, path, "method", methods, &method, err) < 0)
        return -1;
    int body = method < METHOD_POST ? BODY_NONE : BODY_JSON;
    if (field_choice(config, path, "body", FIELDS("none", "json", "form", "multipart", "raw"),
                     &body, err) < 0 ||
        field_get(config, path, "arguments", JSON_OBJECT, &settings, err) < 0)
        return -1;
    route->method = methods[method];
    route->body = (enum body_kind)body;
    if (route->body != BODY_NONE && strcmp(route->method, "HEAD") == 0)
        return error_field(err, "invalid_field", path, "body", "a HEAD request has none");
    if (json_count(settings) > MAX_PLACEMENTS)
        return error_field(err, "invalid_field", path, "arguments", "has more than %d",
                           MAX_PLACEMENTS);
    struct json headers = json_get(config, "headers");
    json_each_member (key, setting, settings) {
        scoped_free char *argument = json_strdup(key);
        scoped_free char *where = xprintf("%s.arguments.%s", path, argument);
        struct placement *placement = add_placement(route, argument);
        if (read_placement(placement, setting, where, err) < 0)
            return -1;
        const char *fault = fault_of(route, placement, headers);
        if (fault)
            return error_field(err, "invalid_field", where, NULL, "%s", fault);
    }
    return read_placeholders(route, path, err);
}

int route_check_names(const struct route *route, struct json parameters, const char *path,
                      struct error *err)
{
    scoped_free char *where = xprintf("%s.arguments", path);
    scoped_buf struct buf names = {0};

    /* A fault of the schema itself is reported where all tools' schemas are checked. */
    if (!route->count || schema_check(parameters, "", IGNORE_ERROR) < 0)
        return 0;
    json_open(&names, NULL, '{');
    for (size_t i = 0; i < route->count; i++)
        json_put_null(&names, route->placements[i].argument);
    json_close(&names, '}');
    return schema_check_names(parameters, json_of(&names), where, err);
}

void route_free(struct route *route)
{
    for (size_t i = 0; i < route->count; i++) {
        free(route->placements[i].argument);
        free(route->placements[i].name);
    }
    free(route->placements);
    free(route->url);
    *route = (struct route){0};
}
