/* The routes of stored agents. */
#include "api/handlers.h"

#include "api/reply.h"
#include "server/views/agents.h"

static struct view_query query_of(struct request *request)
{
    return (struct view_query){.run = query_get(&request->segments, "name")};
}

int agents_index(struct request *request, void *api, struct error *err)
{
    return list_reply(api, request, view_agents, err);
}

int agents_show(struct request *request, void *api, struct error *err)
{
    struct view_query query = query_of(request);

    view_reply(api, request, view_agent, &query);
    return 0;
}

int agents_store(struct request *request, void *api, struct error *err)
{
    struct view_query query = query_of(request);

    if (request_json(request, &query.body, err) < 0)
        return -1;
    checked_change_reply(api, request, stored_agent_check, stored_agent_put, &query);
    return 0;
}

int agents_remove(struct request *request, void *api, struct error *err)
{
    struct view_query query = query_of(request);

    change_reply(api, request, stored_agent_delete, &query, 200);
    return 0;
}
