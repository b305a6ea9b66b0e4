/* Routes as data, so that one dispatcher checks keys, methods and query parameters. */
#pragma once

#include "server/http/request.h"

/* Returns 0 having taken the request, or -1 to have it answered with `err`. */
typedef int route_handler(struct request *request, void *context, struct error *err);

struct route {
    const char *method; /* A GET route answers HEAD too. */
    const char *path;   /* A segment such as {id} matches any that is not empty. */
    enum scope scope;
    route_handler *handler;
    const char *const *parameters; /* Of the query; NULL-terminated, or NULL for none. */
};

/* One layer's routes, ended by one whose method is NULL, and what their handlers are given. */
struct route_table {
    const struct route *routes;
    void *context;
};

/* Takes the request. `tables` ends with one whose routes are NULL. */
void router_dispatch(const struct route_table *tables, const struct auth *auth,
                     struct request *request);
