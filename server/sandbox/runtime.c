#include "server/sandbox/runtime.h"

#include "base/file.h"
#include "base/json/write.h"
#include "base/log.h"
#include "base/map.h"
#include "base/mem.h"
#include "server/sandbox/recipe.h"

#include <dirent.h>
#include <limits.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#define MAX_MANIFEST MIB

struct runtimes {
    char *root;
    char *build_options;
    struct buf recipes;
    pthread_mutex_t mutex; /* Guards the rest. */
    struct runtime **loaded;
    size_t count;
};

static void runtime_free(struct runtime *runtime)
{
    free(runtime->directory);
    cJSON_Delete(runtime->manifest);
    free(runtime);
}

struct runtimes *runtimes_new(const char *data_directory, struct json recipes,
                              const char *build_options)
{
    struct runtimes *runtimes = xalloc(sizeof(*runtimes));

    *runtimes = (struct runtimes){.root = xprintf("%s/runtimes", data_directory),
                                  .build_options = xstrdup(build_options),
                                  .mutex = PTHREAD_MUTEX_INITIALIZER};
    json_put(&runtimes->recipes, NULL, recipes);
    return runtimes;
}

void runtimes_free(struct runtimes *runtimes)
{
    if (!runtimes)
        return;
    for (size_t i = 0; i < runtimes->count; i++)
        runtime_free(runtimes->loaded[i]);
    free((void *)runtimes->loaded);
    buf_free(&runtimes->recipes);
    free(runtimes->build_options);
    free(runtimes->root);
    free(runtimes);
}

static int read_tree(struct runtime *runtime, const char *tree, struct error *err)
{
    scoped_free char *path = xprintf("%s/manifest.json", tree);
    scoped_free char *packages = xprintf("%s/packages", tree);
    scoped_buf struct buf text = {0};

    if (file_read(path, MAX_MANIFEST, &text, err) < 0)
        return -1;
    runtime->manifest = cJSON_ParseWithOpts(buf_str(&text), NULL, true);
    runtime->python = TREE_TEXT(runtime->manifest, "python");
    runtime->interpreter = TREE_TEXT(runtime->manifest, "interpreter");
    if (!*runtime->python || *runtime->interpreter != '/' ||
        !tree_is(TREE_GET(runtime->manifest, "digest"), runtime->digest) ||
        !cJSON_IsObject(TREE_GET(runtime->manifest, "packages")))
        return error_set(err, ERR_INTERNAL, "runtime_missing", "its manifest is damaged");
    runtime->directory = realpath(packages, NULL);
    return runtime->directory ? 0 : error_errno(err, "cannot find %s", packages);
}

static const struct runtime *find_or_load(struct runtimes *runtimes, const char *digest,
                                          const char *tree, struct error *err)
{
    for (size_t i = 0; i < runtimes->count; i++)
        if (strcmp(runtimes->loaded[i]->digest, digest) == 0)
            return runtimes->loaded[i];
    struct runtime *runtime = xalloc(sizeof(*runtime));
    memcpy(runtime->digest, digest, DIGEST_SIZE);
    if (read_tree(runtime, tree, err) < 0) {
        log_warn(NULL, "cannot use the runtime in %s: %s", tree, err->message);
        runtime_free(runtime);
        return NULL;
    }
    return *array_push(runtimes->loaded, runtimes->count) = runtime;
}

/* These two fill `err` only if there is a tree that cannot be read. */
static const struct runtime *by_digest(struct runtimes *runtimes, const char *digest,
                                       struct error *err)
{
    if (!runtimes || strspn(digest, "0123456789abcdef") != DIGEST_SIZE - 1 ||
        digest[DIGEST_SIZE - 1])
        return NULL;
    scoped_free char *tree = xprintf("%s/trees/%s", runtimes->root, digest);
    if (access(tree, F_OK) < 0)
        return NULL;
    pthread_mutex_lock(&runtimes->mutex);
    const struct runtime *runtime = find_or_load(runtimes, digest, tree, err);
    pthread_mutex_unlock(&runtimes->mutex);
    return runtime;
}

static const struct runtime *by_name(struct runtimes *runtimes, const char *name, struct error *err)
{
    char target[PATH_MAX] = "";

    if (!runtimes || !recipe_name_valid(name))
        return NULL;
    scoped_free char *link = xprintf("%s/names/%s", runtimes->root, name);
    return readlink(link, target, sizeof(target) - 1) > 0
               ? by_digest(runtimes, basename(target), err)
               : NULL;
}

static struct json recipe_of(const struct runtimes *runtimes, const char *name)
{
    return runtimes ? json_get(json_of(&runtimes->recipes), name) : (struct json){0};
}

struct json runtimes_preload(const struct runtimes *runtimes, const char *name)
{
    return json_get(recipe_of(runtimes, name), "preload");
}

/* Its version, digest and packages, after the member `key`. */
static cJSON *summary(const struct runtime *runtime, const char *key, const char *value)
{
    return TREE_OBJECT(
        {key, tree_string(value)}, {"python", tree_string(runtime->python)},
        {"digest", tree_string(runtime->digest)},
        {"packages", cJSON_Duplicate(TREE_GET(runtime->manifest, "packages"), true)});
}

void runtime_put_pin(struct buf *out, const char *key, const char *name,
                     const struct runtime *runtime)
{
    tree_put(out, key, summary(runtime, "name", name));
}

bool runtime_suits(const struct runtime *runtime, const char *python)
{
    const char *patch = strrchr(runtime->python, '.');

    return patch && strncmp(runtime->python, python, (size_t)(patch + 1 - runtime->python)) == 0;
}

static bool has_same_requirements(const struct runtime *runtime, struct json recipe)
{
    scoped_map struct map built = {0};
    scoped_map struct map wanted = {0};
    struct json packages = json_get(recipe, "packages");
    int unwanted = 0;

    tree_each (item, TREE_GET(runtime->manifest, "requirements"))
        unwanted += map_count_up(&built, tree_text(item)) == 1;
    json_each (item, packages) {
        scoped_free char *text = json_strdup(item);
        if (map_count_up(&built, text) == 1)
            return false;
        unwanted -= map_count_up(&wanted, text) == 1;
    }
    return unwanted == 0;
}

static bool follows(const struct runtime *runtime, struct json recipe)
{
    scoped_free char *python = json_strdup(json_get(recipe, "python"));
    scoped_free char *series = python && *python != '/' ? xprintf("%s.", python) : NULL;

    return (!series || runtime_suits(runtime, series)) && has_same_requirements(runtime, recipe);
}

/* NULL if there is neither a tree nor a recipe of that name. */
static cJSON *describe(struct runtimes *runtimes, const char *name)
{
    const struct runtime *runtime = by_name(runtimes, name, IGNORE_ERROR);
    struct json recipe = recipe_of(runtimes, name);

    if (!runtime)
        return recipe.text ? TREE_OBJECT({"status", tree_string("unbuilt")}) : NULL;
    return summary(runtime, "status",
                   recipe.text && !follows(runtime, recipe) ? "outdated" : "built");
}

cJSON *runtimes_describe(struct runtimes *runtimes)
{
    scoped_free char *names = xprintf("%s/names", runtimes->root);
    struct dirent **entries = NULL;
    int count = scandir(names, &entries, NULL, alphasort);
    cJSON *all = cJSON_CreateObject();

    json_each_member (key, unused, json_of(&runtimes->recipes)) {
        scoped_free char *name = json_strdup(key);
        cJSON_AddItemToObject(all, name, describe(runtimes, name));
    }
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (!recipe_of(runtimes, name).text)
            cJSON_AddItemToObject(all, name, describe(runtimes, name));
        free(entries[i]);
    }
    free((void *)entries);
    return all;
}

static int unknown_runtime(const struct runtimes *runtimes, const char *name, struct error *err)
{
    scoped_buf struct buf names = {0};

    buf_puts(&names, "default");
    json_each_member (key, unused, runtimes ? json_of(&runtimes->recipes) : (struct json){0}) {
        if (json_is(key, "default"))
            continue;
        buf_puts(&names, ", ");
        json_decode(key, &names);
    }
    return error_field(err, "unknown_runtime", "agent", "runtime",
                       "\"%.100s\" is not configured; this server has: %s", name, names.data);
}

int runtimes_named(struct runtimes *runtimes, const char *name, const struct runtime **found,
                   struct error *err)
{
    *err = (struct error){0};
    *found = by_name(runtimes, name, err);
    if (*found || err->kind == ERR_EXHAUSTED)
        return *found ? 0 : -1;
    if (runtimes && recipe_of(runtimes, name).text)
        return error_field(err, "runtime_not_built", "agent", "runtime",
                           "\"%s\" has not been built; on the server's machine, run: "
                           "reprise runtime build %s%s",
                           name, name, runtimes->build_options);
    return strcmp(name, "default") == 0 ? 0 : unknown_runtime(runtimes, name, err);
}

int runtimes_pinned(struct runtimes *runtimes, struct json pin, const struct runtime **found,
                    struct error *err)
{
    char name[RUNTIME_NAME_SIZE], digest[DIGEST_SIZE + 1];

    *found = NULL;
    if (!json_present(json_get(pin, "digest")))
        return 0;
    *err = (struct error){0};
    *found = by_digest(runtimes, json_copy(json_get(pin, "digest"), digest, sizeof(digest)), err);
    if (*found || err->kind == ERR_EXHAUSTED)
        return *found ? 0 : -1;
    return error_set(err, ERR_UNAVAILABLE, "runtime_missing",
                     "The run needs the runtime \"%s\" with the digest %s, which this server does "
                     "not have. Build that runtime, and then replay or fork the run.",
                     json_copy(json_get(pin, "name"), name, sizeof(name)), digest);
}

void runtimes_repin(struct runtimes *runtimes, struct buf *out, const char *key, struct json pin)
{
    scoped_free char *name = json_strdup(json_get(pin, "name"));
    const struct runtime *runtime;
    struct error err;

    if (name && runtimes_pinned(runtimes, pin, &runtime, &err) < 0 && err.kind != ERR_EXHAUSTED &&
        (runtime = by_name(runtimes, name, &err)))
        runtime_put_pin(out, key, name, runtime);
    else
        json_put_optional(out, key, pin);
}
