#include "server/http/router.h"

#include "base/mem.h"
#include "server/http/admission.h"
#include "server/http/cluster/gateway.h"

#include <event2/buffer.h>
#include <event2/http.h>
#include <string.h>

struct match {
    const struct route *route;
    const struct route_table *table;
    struct buf allowed; /* The methods of other routes with this path. */
};

static const char *path_of(struct evhttp_request *raw)
{
    const char *target = evhttp_request_get_uri(raw);
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(raw));

    /* evhttp takes the "x" of "//x/v1/runs" for a host, and a proxy in front would not. */
    return path && *path && strncmp(target, "//", 2) != 0 ? path : target;
}

static size_t segment_len(const char *path)
{
    return strcspn(path, "/");
}

static bool path_matches(const char *pattern, const char *path)
{
    while (*pattern == '/' && *path == '/') {
        size_t want = segment_len(++pattern);
        size_t got = segment_len(++path);
        if (*pattern == '{' ? got == 0 : want != got || memcmp(pattern, path, got) != 0)
            return false;
        pattern += want;
        path += got;
    }
    return !*pattern && !*path;
}

int router_read_segments(const struct request *request, struct query *segments, struct error *err)
{
    const char *pattern = request->route->path, *path = path_of(request->raw);

    for (; *pattern; pattern += segment_len(pattern), path += segment_len(path)) {
        pattern++;
        path++;
        if (*pattern != '{')
            continue;
        scoped_free char *name = xmemdup(pattern + 1, segment_len(pattern) - 2);
        if (query_add(segments, name, path, segment_len(path), err) < 0)
            return -1;
    }
    return 0;
}

static void find_route(const struct route_table *tables, const char *method, const char *path,
                       struct match *match)
{
    for (const struct route_table *table = tables; table->routes; table++) {
        for (const struct route *route = table->routes; route->method; route++) {
            if (!path_matches(route->path, path))
                continue;
            if (strcmp(route->method, method) == 0) {
                match->route = route;
                match->table = table;
                return;
            }
            buf_printf(&match->allowed, "%s%s%s", match->allowed.len ? ", " : "", route->method,
                       strcmp(route->method, "GET") == 0 ? ", HEAD" : "");
        }
    }
}

static int identify(const struct auth *auth, struct request *request, bool browser,
                    struct error *err)
{
    const char *key = request_header(request, "Authorization");

    if (request->table && request->table->identify)
        return request->table->identify(auth, request, err);
    if (browser && !key)
        return auth_identify_cookie(auth, request_header(request, "Cookie"), &request->caller, err);
    if (auth_identify(auth, key, &request->caller, err) < 0)
        return -1;
    return auth_enter_project(auth, &request->caller, request_header(request, PROJECT_HEADER), err);
}

static int find_route_and_caller(const struct route_table *tables, const struct auth *auth,
                                 struct request *request, struct match *match, struct error *err)
{
    const char *path = path_of(request->raw);

    find_route(tables, strcmp(request->method, "HEAD") == 0 ? "GET" : request->method, path, match);
    const struct route *route = match->route;
    bool browser = route && match->table->fail && !match->table->identify;
    request->route = route;
    request->table = match->table;
    request->query.skips_blank = browser || (route && route->scope == SCOPE_PUBLIC);
    for (const struct route_table *table = tables; !route && table->routes; table++) {
        if (table->claims && table->claims(request)) {
            request->table = table;
            return error_set(err, ERR_NOT_FOUND, "not_served", "Reprise does not serve %s %.200s",
                             request->method, path);
        }
    }
    if ((!route || route->scope != SCOPE_PUBLIC) && identify(auth, request, browser, err) < 0)
        return -1;
    if (!route && match->allowed.len) {
        request_set_header(request, "Allow", match->allowed.data);
        return error_set(err, ERR_METHOD, "method_not_allowed", "%.200s takes only %s", path,
                         match->allowed.data);
    }
    if (!route)
        return error_set(err, ERR_NOT_FOUND, "not_found", "there is no route %.200s", path);
    if (!caller_may(&request->caller, route->scope) &&
        !(request->caller.scopes & route->lesser_scope))
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "%s %s needs the scope %s, which this key lacks", route->method,
                         route->path, scope_name(route->scope));
    return 0;
}

static int check_request(const struct auth *auth, struct request *request, struct error *err)
{
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(request->raw);
    const struct route *route = request->route;

    if (route->scope != SCOPE_PUBLIC && auth->admission &&
        admission_charge(auth->admission, request, err) < 0)
        return -1;
    if (route->body == BODY_SMALL &&
        evbuffer_get_length(evhttp_request_get_input_buffer(request->raw)) > MAX_SMALL_BODY)
        return error_set(err, ERR_TOO_LARGE, "too_large", "%s %s takes a body of at most %zu KiB",
                         route->method, route->path, MAX_SMALL_BODY / KIB);
    if (router_read_segments(request, &request->segments, err) < 0 ||
        query_parse(&request->query, evhttp_uri_get_query(uri), route->parameters, err) < 0 ||
        query_bool(&request->query, "all_projects", &request->all_projects, err) < 0)
        return -1;
    if (request->all_projects && !caller_may(&request->caller, SCOPE_SERVER))
        return error_set(err, ERR_FORBIDDEN, "forbidden",
                         "all_projects needs the key of the server's administrator");
    return 0;
}

void router_refuse(struct request *request, const struct error *err)
{
    if (request->table && request->table->fail)
        request->table->fail(request, request->table->context, err);
    else
        request_fail(request, err);
}

static void handle(void *arg, const struct error *refusal)
{
    struct request *request = arg;
    struct error err;

    if (request_still_wanted(request, &err) < 0) {
        request_fail(request, &err);
        return;
    }
    struct evbuffer *body = evhttp_request_get_input_buffer(request->raw);
    if (refusal || request->route->handler(request, request->table->context, &err) < 0)
        router_refuse(request, refusal ? refusal : &err);
    /* Even if answered, `raw` lives until the reply is written. A long wait keeps no body. */
    evbuffer_drain(body, evbuffer_get_length(body));
}

static int check_json(void *request, struct error *err)
{
    return request_json(request, &(struct json){0}, err);
}

static void on_granted(void *arg, const struct error *refusal)
{
    struct request *request = arg;

    if (!refusal && request->connection && request->route->body == BODY_JSON)
        request_read_body(request, check_json, handle, request);
    else
        handle(request, refusal);
}

void router_dispatch(const struct route_table *tables, const struct auth *auth,
                     struct request *request)
{
    struct match match = {0};
    struct error err;

    query_free(&request->segments); /* It may have been dispatched before. */
    bool refused = find_route_and_caller(tables, auth, request, &match, &err) < 0 || !match.route;
    buf_free(&match.allowed);
    if (request->visit && !gateway_admits(request, refused ? &err : NULL))
        return;
    if (refused || check_request(auth, request, &err) < 0)
        handle(request, &err);
    else if (match.route->scope != SCOPE_PUBLIC && auth->admission)
        admission_grant(auth->admission, request, on_granted);
    else
        on_granted(request, NULL);
}
