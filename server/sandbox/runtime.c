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
    free(runtime->python);
    free(runtime->interpreter);
    buf_free(&runtime->manifest);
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
    struct json manifest;

    if (file_read(path, MAX_MANIFEST, &text, err) < 0 ||
        json_parse(buf_str(&text), text.len, &manifest, err) < 0)
        return -1;
    json_minify(&runtime->manifest, manifest);
    runtime->python = json_strdup(json_get(manifest, "python"));
    runtime->interpreter = json_strdup(json_get(manifest, "interpreter"));
    if (!runtime->python || !runtime->interpreter || runtime->interpreter[0] != '/' ||
        !json_is(json_get(manifest, "digest"), runtime->digest) ||
        json_type(json_get(manifest, "packages")) != JSON_OBJECT)
        return error_set(err, ERR_INTERNAL, "runtime_missing", "its manifest is damaged");
    runtime->directory = realpath(packages, NULL);
    return runtime->directory ? 0 : error_errno(err, "cannot find %s", packages);
}

static const struct runtime *find_or_load(struct runtimes *runtimes, const char *digest,
                                          const char *tree)
{
    struct error err;

    for (size_t i = 0; i < runtimes->count; i++)
        if (strcmp(runtimes->loaded[i]->digest, digest) == 0)
            return runtimes->loaded[i];
    struct runtime *runtime = xalloc(sizeof(*runtime));
    memcpy(runtime->digest, digest, DIGEST_SIZE);
    if (read_tree(runtime, tree, &err) < 0) {
        log_warn(NULL, "cannot use the runtime in %s: %s", tree, err.message);
        runtime_free(runtime);
        return NULL;
    }
    return *array_push(runtimes->loaded, runtimes->count) = runtime;
}

static const struct runtime *by_digest(struct runtimes *runtimes, const char *digest)
{
    if (!runtimes || strspn(digest, "0123456789abcdef") != DIGEST_SIZE - 1 ||
        digest[DIGEST_SIZE - 1])
        return NULL;
    scoped_free char *tree = xprintf("%s/trees/%s", runtimes->root, digest);
    if (access(tree, F_OK) < 0)
        return NULL;
    pthread_mutex_lock(&runtimes->mutex);
    const struct runtime *runtime = find_or_load(runtimes, digest, tree);
    pthread_mutex_unlock(&runtimes->mutex);
    return runtime;
}

static const struct runtime *by_name(struct runtimes *runtimes, const char *name)
{
    char target[PATH_MAX] = "";

    if (!runtimes || !recipe_name_valid(name))
        return NULL;
    scoped_free char *link = xprintf("%s/names/%s", runtimes->root, name);
    return readlink(link, target, sizeof(target) - 1) > 0 ? by_digest(runtimes, basename(target))
                                                          : NULL;
}

static struct json recipe_of(const struct runtimes *runtimes, const char *name)
{
    return runtimes ? json_get(json_of(&runtimes->recipes), name) : (struct json){0};
}

static void put_pinned_members(struct buf *out, const struct runtime *runtime)
{
    json_put_str(out, "python", runtime->python);
    json_put_str(out, "digest", runtime->digest);
    json_put(out, "packages", json_get(json_of(&runtime->manifest), "packages"));
}

void runtime_put_pin(struct buf *out, const char *key, const char *name,
                     const struct runtime *runtime)
{
    json_open(out, key, '{');
    json_put_str(out, "name", name);
    put_pinned_members(out, runtime);
    json_close(out, '}');
}

bool runtime_suits(const struct runtime *runtime, const char *python)
{
    const char *patch = strrchr(runtime->python, '.');

    return patch && strncmp(runtime->python, python, (size_t)(patch + 1 - runtime->python)) == 0;
}

/* Whether each string of one array is in the other. */
static bool is_subset(struct json some, struct json all)
{
    scoped_map struct map seen = {0};

    json_each (item, all) {
        scoped_free char *text = json_strdup(item);
        map_put(&seen, text ? text : "", &seen);
    }
    json_each (item, some) {
        scoped_free char *text = json_strdup(item);
        if (!text || !map_get(&seen, text))
            return false;
    }
    return true;
}

static bool follows(const struct runtime *runtime, struct json recipe)
{
    struct json built = json_get(json_of(&runtime->manifest), "requirements");
    struct json wanted = json_get(recipe, "packages");
    scoped_free char *python = json_strdup(json_get(recipe, "python"));

    if (python && *python != '/') {
        scoped_free char *series = xprintf("%s.", python);
        if (!runtime_suits(runtime, series))
            return false;
    }
    return is_subset(built, wanted) && is_subset(wanted, built);
}

static void describe_one(struct runtimes *runtimes, const char *name, struct buf *out)
{
    const struct runtime *runtime = by_name(runtimes, name);
    struct json recipe = recipe_of(runtimes, name);

    if (!runtime && !recipe.text)
        return;
    json_open(out, name, '{');
    if (runtime) {
        json_put_str(out, "status",
                     recipe.text && !follows(runtime, recipe) ? "outdated" : "built");
        put_pinned_members(out, runtime);
    } else {
        json_put_str(out, "status", "unbuilt");
    }
    json_close(out, '}');
}

void runtimes_describe(struct runtimes *runtimes, struct buf *out)
{
    scoped_free char *names = xprintf("%s/names", runtimes->root);
    struct dirent **entries = NULL;
    int count = scandir(names, &entries, NULL, alphasort);

    json_open(out, NULL, '{');
    json_each_member (key, unused, json_of(&runtimes->recipes)) {
        scoped_free char *name = json_strdup(key);
        describe_one(runtimes, name, out);
    }
    for (int i = 0; i < count; i++) {
        if (!recipe_of(runtimes, entries[i]->d_name).text)
            describe_one(runtimes, entries[i]->d_name, out);
        free(entries[i]);
    }
    free((void *)entries);
    json_close(out, '}');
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
    *found = by_name(runtimes, name);
    if (*found)
        return 0;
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
    *found = by_digest(runtimes, json_copy(json_get(pin, "digest"), digest, sizeof(digest)));
    if (*found)
        return 0;
    return error_set(err, ERR_UNAVAILABLE, "runtime_missing",
                     "The run needs the runtime \"%s\" with the digest %s, which this server does "
                     "not have. Build that runtime, and then replay or fork the run.",
                     json_copy(json_get(pin, "name"), name, sizeof(name)), digest);
}

void runtimes_repin(struct runtimes *runtimes, struct buf *out, const char *key, struct json pin)
{
    scoped_free char *name = json_strdup(json_get(pin, "name"));
    const struct runtime *runtime;
    struct error ignored;

    if (name && runtimes_pinned(runtimes, pin, &runtime, &ignored) < 0 &&
        (runtime = by_name(runtimes, name)))
        runtime_put_pin(out, key, name, runtime);
    else
        json_put_optional(out, key, pin);
}
