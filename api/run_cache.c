#include "api/run_cache.h"

#include "base/id.h"
#include "base/mem.h"

#include <stdio.h>
#include <string.h>

#define ENTRIES 1024
#define MAX_RUN_BYTES (8 * KIB)

struct entry {
    int64_t revision;
    char project[NAME_SIZE], id[ID_SIZE];
    char *run; /* NULL if the entry is empty. */
    size_t len;
};

/* An id has one place, which it takes from whichever run was there. */
struct run_cache {
    struct entry entries[ENTRIES];
};

struct run_cache *run_cache_new(void)
{
    return xalloc(sizeof(struct run_cache));
}

void run_cache_free(struct run_cache *cache)
{
    for (size_t i = 0; cache && i < ENTRIES; i++)
        free(cache->entries[i].run);
    free(cache);
}

static size_t place_of(const char *id)
{
    size_t hash = 0;

    for (; *id; id++)
        hash = (hash * 37 + (unsigned char)*id) % ENTRIES;
    return hash;
}

void run_cache_put(struct run_cache *cache, int64_t revision, const char *project, const char *id,
                   const struct buf *run)
{
    struct entry *entry = &cache->entries[place_of(id)];

    if (revision < 0 || run->len > MAX_RUN_BYTES)
        return;
    free(entry->run);
    *entry = (struct entry){revision, .run = xmemdup(run->data, run->len), .len = run->len};
    snprintf(entry->project, sizeof(entry->project), "%s", project);
    snprintf(entry->id, sizeof(entry->id), "%s", id);
}

bool run_cache_get(const struct run_cache *cache, int64_t revision, const char *project,
                   const char *id, struct buf *out)
{
    const struct entry *entry = &cache->entries[place_of(id)];

    if (!entry->run || entry->revision != revision || strcmp(entry->id, id) != 0 ||
        strcmp(entry->project, project) != 0)
        return false;
    buf_add(out, entry->run, entry->len);
    return true;
}
