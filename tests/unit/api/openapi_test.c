/* Holds the OpenAPI document to the route table, both ways. */
#include "api/api.h"
#include "base/embedded.h"
#include "base/mem.h"
#include "tests/unit/check.h"

#include <ctype.h>

static struct json document;
static int faults;

static void expect(bool holds, const struct route *route, const char *fault, const char *name)
{
    if (holds)
        return;
    fprintf(stderr, "api/openapi.json: %s %s %s%s\n", route->method, route->path, fault, name);
    faults++;
}

static struct json resolve(struct json parameter)
{
    scoped_free char *reference = json_strdup(json_get(parameter, "$ref"));
    struct json shared = json_get(json_get(document, "components"), "parameters");

    return reference ? json_get(shared, strrchr(reference, '/') + 1) : parameter;
}

static void check_parameters(const struct route *route, struct json parameters)
{
    size_t documented = 0, taken = 0;

    json_each (item, parameters)
        documented += json_is(json_get(resolve(item), "in"), "query");
    for (; route->parameters && route->parameters[taken]; taken++) {
        bool found = false;
        json_each (item, parameters)
            found |= json_is(json_get(resolve(item), "in"), "query") &&
                     json_is(json_get(resolve(item), "name"), route->parameters[taken]);
        expect(found, route, "lacks the parameter ", route->parameters[taken]);
    }
    expect(documented <= taken, route, "has a parameter that the route does not take", "");
}

static void check_scope(const struct route *route, struct json security)
{
    struct json named = json_at(json_get(json_at(security, 0), "key"), 0);

    expect(route->scope == SCOPE_PUBLIC ? !json_count(security)
                                        : json_is(named, scope_name(route->scope)),
           route, "names the wrong scope", "");
}

int main(void)
{
    const char *text = embedded_text("api/openapi.json");
    size_t routes = 0, operations = 0;
    struct error err;

    CHECK(json_parse(text, strlen(text), &document, &err) == 0);
    struct json paths = json_get(document, "paths");
    for (const struct route *route = api_routes; route->method; route++, routes++) {
        scoped_free char *method = xstrdup(route->method);
        for (char *at = method; *at; at++)
            *at = (char)tolower(*at);
        struct json operation = json_get(json_get(paths, route->path), method);
        expect(json_present(operation), route, "is missing", "");
        check_parameters(route, json_get(operation, "parameters"));
        check_scope(route, json_get(operation, "security"));
    }
    json_each_member (path, methods, paths)
        operations += json_count(methods);
    CHECK(faults == 0);
    CHECK(operations == routes);
    return 0;
}
