#include "api/chat/chat.h"

#include "api/reply.h"
#include "base/json/write.h"
#include "server/views/agents.h"

static void put_model(struct buf *out, const char *id, struct json stored)
{
    json_open(out, NULL, '{');
    json_put_str(out, "id", id);
    json_put_str(out, "object", "model");
    json_put_int(out, "created", json_time(json_get(stored, "created_at")) / 1000);
    json_put(out, "owned_by", json_get(stored, "author"));
    json_close(out, '}');
}

static int view_model(struct db *db, const struct view_query *query, struct buf *out,
                      struct error *err)
{
    scoped_buf struct buf stored = {0};

    if (view_agent(db, query, &stored, err) < 0)
        return -1;
    put_model(out, query->run, json_of(&stored));
    return 0;
}

/* The protocol has no pages. */
static int view_models(struct db *db, const struct view_query *query, struct buf *out,
                       struct error *err)
{
    struct view_query next = *query;
    char cursor[ID_SIZE], name[ID_SIZE];

    json_open(out, NULL, '{');
    json_put_str(out, "object", "list");
    json_open(out, "data", '[');
    do {
        scoped_buf struct buf page = {0};
        if (view_agents(db, &next, &page, err) < 0)
            return -1;
        struct json agents = json_get(json_of(&page), "data");
        json_each (stored, agents)
            put_model(out, json_copy(json_get(stored, "name"), name, sizeof(name)), stored);
        next.cursor = json_copy(json_get(json_of(&page), "next_cursor"), cursor, sizeof(cursor));
    } while (*cursor);
    json_close(out, ']');
    json_close(out, '}');
    return 0;
}

int chat_models(struct request *request, void *api, struct error *err)
{
    view_reply(api, request, view_models, &(struct view_query){0});
    return 0;
}

int chat_model(struct request *request, void *api, struct error *err)
{
    view_reply(api, request, view_model,
               &(struct view_query){.run = query_get(&request->segments, "name")});
    return 0;
}
