#include "base/map.h"

#include "base/mem.h"

#include <search.h>
#include <string.h>

struct map_entry {
    const char *name;
    void *value;
    int count;
    char name_storage[];
};

static int compare(const void *a, const void *b)
{
    return strcmp(((const struct map_entry *)a)->name, ((const struct map_entry *)b)->name);
}

static struct map_entry *find(const struct map *map, const char *name)
{
    struct map_entry **found = tfind(&(struct map_entry){.name = name}, &map->root, compare);

    return found ? *found : NULL;
}

static struct map_entry *find_or_add(struct map *map, const char *name)
{
    struct map_entry *entry = find(map, name);

    if (entry)
        return entry;
    size_t size = strlen(name) + 1;
    entry = xalloc(sizeof(*entry) + size);
    entry->name = memcpy(entry->name_storage, name, size);
    if (!tsearch(entry, &map->root, compare))
        abort();
    return entry;
}

void *map_get(const struct map *map, const char *name)
{
    struct map_entry *entry = find(map, name);

    return entry ? entry->value : NULL;
}

void map_put(struct map *map, const char *name, void *value)
{
    find_or_add(map, name)->value = value;
}

void map_remove(struct map *map, const char *name)
{
    struct map_entry *entry = find(map, name);

    if (entry)
        tdelete(entry, &map->root, compare);
    free(entry);
}

struct walk {
    void (*visit)(void *arg, const char *name, void *value);
    void *arg;
};

static void visit_node(const void *node, VISIT order, void *arg)
{
    const struct map_entry *entry = *(struct map_entry *const *)node;
    const struct walk *walk = arg;

    if (order == postorder || order == leaf)
        walk->visit(walk->arg, entry->name, entry->value);
}

void map_each(const struct map *map, void (*visit)(void *arg, const char *name, void *value),
              void *arg)
{
    twalk_r(map->root, visit_node, &(struct walk){visit, arg});
}

int map_count_up(struct map *map, const char *name)
{
    return ++find_or_add(map, name)->count;
}

void map_free(struct map *map)
{
    tdestroy(map->root, free);
    map->root = NULL;
}

static void free_with_value(void *entry)
{
    free(((struct map_entry *)entry)->value);
    free(entry);
}

void map_free_with_values(struct map *map)
{
    tdestroy(map->root, free_with_value);
    map->root = NULL;
}
