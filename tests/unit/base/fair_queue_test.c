/* Random pushes, removals, takes and finishes, checked against what the header promises. */
#include "base/fair_queue.h"
#include "base/mem.h"
#include "tests/unit/check.h"

#define STEPS 400

static const char *const names[] = {NULL, "a", "b", "c", "d"};
#define PROJECTS ((int)countof(names))

struct item {
    int project;
    bool waits;
};

struct model {
    struct fair_queue *queue;
    struct item items[STEPS];
    int count, free_slots, held[PROJECTS];
    bool overtook[PROJECTS][PROJECTS]; /* The first had a turn while the second has waited. */
};

static struct item *oldest(struct model *model, int project)
{
    for (int i = 0; i < model->count; i++)
        if (model->items[i].waits && model->items[i].project == project)
            return &model->items[i];
    return NULL;
}

static bool may_start(struct model *model, int project)
{
    return oldest(model, project) && (project ? model->held[project] : 0) < model->free_slots;
}

static void stop_waiting(struct model *model, int project)
{
    for (int other = 0; other < PROJECTS; other++)
        model->overtook[other][project] = false;
}

static bool take(struct model *model)
{
    bool any = false;

    for (int project = 0; project < PROJECTS; project++)
        any |= may_start(model, project);
    CHECK(fair_queue_ready(model->queue) == any);
    struct item *item = fair_queue_take(model->queue);
    CHECK((item != NULL) == any);
    if (!item)
        return false;
    int project = item->project;
    CHECK(may_start(model, project) && item == oldest(model, project));
    for (int other = 0; other < PROJECTS; other++) {
        CHECK(!(model->overtook[project][other] && may_start(model, other)));
        model->overtook[project][other] = oldest(model, other) != NULL;
    }
    stop_waiting(model, project);
    item->waits = false;
    model->held[project]++;
    model->free_slots--;
    return true;
}

static void push(struct model *model, int project)
{
    bool idle = !model->held[project] && !oldest(model, project);

    for (int other = 0; idle && other < PROJECTS; other++)
        model->overtook[project][other] &= !model->held[other];
    model->items[model->count] = (struct item){project, true};
    fair_queue_push(model->queue, names[project], &model->items[model->count++]);
}

static void test_an_idle_project_goes_first(void)
{
    struct fair_queue *queue = fair_queue_new(100);
    int items[3];

    fair_queue_push(queue, "busy", &items[0]);
    fair_queue_push(queue, "busy", &items[2]);
    CHECK(fair_queue_take(queue) == &items[0]);
    fair_queue_push(queue, "idle", &items[1]);
    CHECK(fair_queue_take(queue) == &items[1] && fair_queue_take(queue) == &items[2]);
    fair_queue_finish(queue, "busy");
    fair_queue_finish(queue, "busy");
    fair_queue_finish(queue, "idle");
    fair_queue_free(queue);
}

static void finish(struct model *model, int project)
{
    if (!model->held[project])
        return;
    fair_queue_finish(model->queue, names[project]);
    model->held[project]--;
    model->free_slots++;
}

static void withdraw(struct model *model, struct item *item)
{
    CHECK(fair_queue_remove(model->queue, names[item->project], item) == item->waits);
    item->waits = false;
    if (!oldest(model, item->project))
        stop_waiting(model, item->project);
}

static void test_seed(uint64_t seed)
{
    struct model model = {.free_slots = 1 + (int)draw(&seed, 8)};

    model.queue = fair_queue_new(model.free_slots);
    for (int step = 0; step < STEPS; step++) {
        int project = (int)draw(&seed, PROJECTS), action = (int)draw(&seed, 10);
        if (action < 3) {
            push(&model, project);
        } else if (action < 6) {
            take(&model);
        } else if (action < 9) {
            finish(&model, project);
        } else if (model.count) {
            withdraw(&model, &model.items[draw(&seed, (uint32_t)model.count)]);
        }
    }
    do
        for (int project = 0; project < PROJECTS; project++)
            while (model.held[project])
                finish(&model, project);
    while (take(&model));
    for (int i = 0; i < model.count; i++)
        CHECK(!model.items[i].waits);
    fair_queue_free(model.queue);
}

int main(void)
{
    for (uint64_t seed = 0; seed < 200; seed++)
        test_seed(seed);
    test_an_idle_project_goes_first();
    return 0;
}
