/* The queue against a plain list, under seeded additions, promotions, removals and turns. */
#include "base/mem.h"
#include "server/runner/queue.h"
#include "tests/unit/check.h"

#define RUNS 200
#define MOVES 20000

struct entry {
    char id[ID_SIZE];
    bool queued;
    struct queue_place place;
};

/* Lower goes first. */
static int64_t rank(struct queue_place place, int number)
{
    return ((-place.priority * 2 + (place.stage != STAGE_BEGUN)) * 10 + place.due_at) * RUNS +
           number;
}

static void take_turn(struct queue *queue, struct entry *entries)
{
    char id[ID_SIZE];
    int best = -1;

    for (int i = 0; i < RUNS; i++)
        if (entries[i].queued &&
            (best < 0 || rank(entries[i].place, i) < rank(entries[best].place, best)))
            best = i;
    CHECK((queue_take(queue, id) != NULL) == (best >= 0));
    if (best < 0)
        return;
    CHECK(strcmp(id, entries[best].id) == 0);
    entries[best].queued = false;
}

int main(void)
{
    static struct entry entries[RUNS];
    struct catalog whole = {.models = JSON_LITERAL("{}"),
                            .first_tools = &(struct toolset){{"{}", 2}}};
    struct error err;
    struct projects *projects = projects_new((struct json){0}, &whole, &err);
    uint64_t seed = 1;

    CHECK(projects);
    struct queue *queue = queue_new(projects, false);
    struct project_queue *line = queue_of_project(queue, "default");
    for (int i = 0; i < RUNS; i++)
        snprintf(entries[i].id, ID_SIZE, "run_%03d", i);
    for (int move = 0; move < MOVES; move++) {
        struct entry *entry = &entries[draw(&seed, RUNS)];
        struct queue_place place = {(int)draw(&seed, 5) - 2};
        uint32_t kind = draw(&seed, move / 1000 % 2 ? 3 : 8);
        place.stage = draw(&seed, 4) ? STAGE_DUE : STAGE_BEGUN;
        place.due_at = draw(&seed, 10);
        if (kind == 0) {
            take_turn(queue, entries);
        } else if (kind == 1) {
            queue_remove(queue, entry->id);
            entry->queued = false;
        } else {
            queue_add(queue, line, entry->id, place);
            if (!entry->queued || rank(place, 0) < rank(entry->place, 0))
                entry->place = place;
            entry->queued = true;
        }
        CHECK(queue_has(queue, entry->id) == entry->queued);
    }
    queue_free(queue);
    projects_free(projects);
    return 0;
}
