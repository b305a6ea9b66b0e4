/* What other kinds of tool share with the `http` one. Private to this folder. */
#pragma once

#include "base/io/endpoint.h"
#include "server/tools/kind.h"

/* Reads "url" and "headers". */
int http_tool_read_endpoint(struct endpoint *endpoint, struct json config, const char *path,
                            struct error *err);
/* Counts the endpoint's URL among its secrets, if its `setting` names a variable or a file. */
void http_tool_note_secret_url(struct endpoint *endpoint, struct json setting);

/* A service's address, headers and secrets. All the operations of an API share one. */
struct http_tool {
    struct http_client *client;
    char *name;
    struct endpoint endpoint;
};

/* Its endpoint is still to be read. */
struct http_tool *http_tool_new(struct http_client *client, const char *name);
void http_tool_free(struct http_tool *tool);
/* The state of an http_tool_kind that borrows `service`. `url` may have placeholders, and `config`
 * has ROUTE_FIELDS and "content_type". */
void *http_operation_new(struct http_tool *service, const char *name, const char *url,
                         struct json config, const char *path, struct error *err);

/* As http_tool_kind.start, but a GET of `url`. */
void *http_tool_get(const struct http_tool *tool, const char *url,
                    const struct tool_request *request, tool_replied *done, void *arg);
/* As those of a tool_kind. `tool` is a struct http_tool. */
void http_tool_cancel(void *state);
int http_tool_read_result(const void *tool, struct buf *reply, struct buf *result,
                          struct error *err);
