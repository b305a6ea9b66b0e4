/* Pointers by name, in a balanced tree, so that no choice of names makes it slow. `{0}` is empty.
 */
#pragma once

struct map {
    void *root;
};

/* NULL if the name is not there. */
void *map_get(const struct map *map, const char *name);
/* Adds or replaces. Copies the name, and borrows the value. */
void map_put(struct map *map, const char *name, void *value);
void map_remove(struct map *map, const char *name);
/* Adds one to a counter kept under that name, and returns it. A map holds counters or pointers. */
int map_count_up(struct map *map, const char *name);
/* Visits each name, in order. */
void map_each(const struct map *map, void (*visit)(void *arg, const char *name, void *value),
              void *arg);
/* Leaves the map empty and usable. Does not free the values. */
void map_free(struct map *map);
void map_free_with_values(struct map *map);

#define scoped_map __attribute__((cleanup(map_free)))
