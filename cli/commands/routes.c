#include "api/api.h"
#include "cli/commands/commands.h"
#include "web/web.h"

#include <stdio.h>

static void print_table(const struct route *routes)
{
    for (const struct route *route = routes; route->method; route++)
        printf("%-6s  %-44s  %s\n", route->method, route->path, scope_name(route->scope));
}

static int print_routes(const struct args *args, struct error *err)
{
    print_table(api_routes);
    print_table(web_routes);
    return STATUS_OK;
}

const struct subcommand routes_subcommand = {
    .name = "routes",
    .summary = "List the server's routes and their scopes",
    .syntax.about =
        "Prints the method, the path and the scope of every route and page, but for E2B's.",
    .act = print_routes,
};
