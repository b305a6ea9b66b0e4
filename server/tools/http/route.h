/* Where an HTTP tool's request goes, and where each argument goes in it. No I/O. */
#pragma once

#include "base/json/json.h"

/* The settings that route_read() takes, for a fields_check(). */
#define ROUTE_FIELDS "method", "body", "arguments"

enum body_kind {
    BODY_NONE,
    BODY_JSON,
    BODY_FORM,
    BODY_MULTIPART,
    BODY_RAW
};

enum argument_place {
    IN_PATH,
    IN_QUERY,
    IN_HEADER,
    IN_FIELD,
    IN_FILE,
    IN_BODY
};

/* How an array or an object is spelt; see docs/reference/tools/tools.md. */
enum argument_style {
    STYLE_REPEAT,
    STYLE_COMMA,
    STYLE_SPACE,
    STYLE_PIPE,
    STYLE_BRACKETS,
    STYLE_SPREAD,
    STYLE_JSON,
};

struct placement {
    char *argument;
    char *name; /* As the service knows it. */
    enum argument_place in;
    enum argument_style style;
    bool slashes; /* A value in the path may hold them, encoded. */
};

struct route {
    const char *method;
    char *url; /* With "{argument}" in its path or query. */
    enum body_kind body;
    struct placement *placements;
    size_t count;
};

/* Reads ROUTE_FIELDS from `config`, whose "headers" no argument may replace. `url` is one that
 * endpoint_set_url() takes. Call route_free() even after a failure. */
int route_read(struct route *route, const char *url, struct json config, const char *path,
               struct error *err);
void route_free(struct route *route);
/* Whether the method is one that changes nothing. */
bool route_reads(const struct route *route);
/* NULL if the argument has no place of its own. */
const struct placement *route_find(const struct route *route, const char *argument);
/* The name in the "{name}" that `text` starts with, for the caller to free; or NULL. */
char *route_placeholder(const char *text);
/* Whether an argument may be sent as that header, beside the configured `headers`. */
bool route_may_set_header(struct json headers, const char *name);
/* Refuses `parameters` that name their members, and lack one that the route places. */
int route_check_names(const struct route *route, struct json parameters, const char *path,
                      struct error *err);
