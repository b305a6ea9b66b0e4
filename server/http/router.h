/* Routes as data, so that one dispatcher checks keys, methods and query parameters. */
#pragma once

#include "server/http/request.h"

/* Returns 0 having taken the request, or -1 to have it answered with `err`. */
typedef int route_handler(struct request *request, void *context, struct error *err);

/* Adds members to a problem document, for clients that expect another shape. */
typedef void route_error_extra(struct buf *out, const struct error *err);

#define MAX_SMALL_BODY ((size_t)256 << 10)

enum route_body {
    BODY_SMALL, /* A larger one is refused. */
    BODY_JSON,  /* Checked before the handler is called, off the loop if it is large. */
    BODY_LARGE, /* The handler takes it, or calls request_read_body(). */
};

/* Where a request is served, if servers share a database. */
enum route_place {
    SERVED_BY_HOLDER, /* Of its project. */
    SERVED_HERE,      /* It is about this server, or needs no database. */
    SERVED_ANYWHERE,  /* Here, with keys and sessions as the database has them now. */
};

/* Finds the project of a request that has no caller. Runs in a job of the store. */
typedef int route_locator(struct db *db, const struct query *segments, char project[NAME_SIZE],
                          struct error *err);

struct route {
    const char *method; /* A GET route answers HEAD too. */
    const char *path;   /* A segment such as {id} matches any that is not empty. */
    enum scope scope;
    route_handler *handler;
    const char *const *parameters;  /* Of the query; NULL-terminated, or NULL for none. */
    const void *detail;             /* For a handler that serves several routes. */
    route_error_extra *error_extra; /* Or NULL. */
    enum scope lesser_scope; /* If set, it lets a caller in too, and the handler limits it. */
    /* The handler finds the path's ids only in the caller's project, which saves a lookup. */
    bool checks_project;
    enum route_body body;
    const char *error_type; /* For clients that read no other; NULL for a problem document's. */
    enum route_place place;
    route_locator *locate;  /* NULL for the caller's project. */
    bool confirms_delivery; /* By request_confirm(), and so knows a request that comes again. */
    bool cannot_resume;     /* Its usual clients fail if it is let go, so that is put off. */
};

/* One layer's routes, ended by one whose method is NULL, and what their handlers are given. */
struct route_table {
    const struct route *routes;
    void *context;
    /* Answers in place of a problem document. Without `identify` the routes are then a browser's,
     * which take a session's cookie in place of a key, and ignore parameters that are blank. */
    void (*fail)(struct request *request, void *context, const struct error *err);
    /* For another product's protocol. The first fills in the caller. The second says whether a
     * request that has no route is of that protocol, and so fails with `not_served`. */
    int (*identify)(const struct auth *auth, struct request *request, struct error *err);
    bool (*claims)(const struct request *request);
};

/* Takes the request. `tables` ends with one whose routes are NULL. */
void router_dispatch(const struct route_table *tables, const struct auth *auth,
                     struct request *request);
/* For server/http/. Answers with the error, in the form that the request's table has for that. */
void router_refuse(struct request *request, const struct error *err);
/* Likewise. Adds the {name} parts of the request's path. */
int router_read_segments(const struct request *request, struct query *segments, struct error *err);
