/* reprise runtime: builds and lists runtimes. Works on the data directory, with no server. */
#include "server/sandbox/runtime.h"
#include "base/embedded.h"
#include "base/file.h"
#include "base/mem.h"
#include "cli/commands/commands.h"
#include "cli/terminal.h"
#include "server/runtimes.h"
#include "server/sandbox/recipe.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ROW "%-16s %-9s %-8s %-13.12s %s\n"

static void print_row(const cJSON *runtime)
{
    scoped_buf struct buf packages = {0};

    tree_each (package, TREE_GET(runtime, "packages"))
        buf_printf(&packages, "%s%s==%s", packages.len ? " " : "", package->string,
                   tree_text(package));
    say(stdout, ROW, runtime->string, TREE_TEXT(runtime, "status"), TREE_TEXT(runtime, "python"),
        TREE_TEXT(runtime, "digest"), buf_str(&packages));
}

static int list(const struct config *config, const char *data_directory, bool as_json)
{
    struct runtimes *runtimes = runtime_catalog(config, data_directory);
    cJSON *all = runtimes_describe(runtimes);
    scoped_buf struct buf text = {0};

    runtimes_free(runtimes);
    if (as_json) {
        tree_put(&text, NULL, all);
        say_json(stdout, json_of(&text));
        return STATUS_OK;
    }
    printf(ROW, "NAME", "STATUS", "PYTHON", "DIGEST", "PACKAGES");
    tree_each (runtime, all)
        print_row(runtime);
    cJSON_Delete(all);
    return STATUS_OK;
}

/* A path, or a name to be looked for on PATH. The caller frees it. */
static char *choose_python(const struct config *config, struct json recipe)
{
    scoped_free char *named = json_strdup(json_get(recipe, "python"));

    if (!named)
        named = json_strdup(json_get(config->sandbox, "python"));
    if (named && *named == '/')
        return xstrdup(named);
    scoped_free char *system = xprintf("/usr/bin/python%s", named ? named : "3");
    return xstrdup(access(system, X_OK) == 0 ? system : basename(system));
}

/* On standard input, since the index's address may hold a password. */
static int hand_over(const struct buf *order, struct error *err)
{
    int fd = memfd_create("order", 0);

    if (fd < 0 || file_write_all(fd, order->data, order->len) < 0 || lseek(fd, 0, SEEK_SET) < 0 ||
        dup2(fd, STDIN_FILENO) < 0)
        return error_errno(err, "cannot make a file in memory");
    if (fd != STDIN_FILENO)
        close(fd);
    return 0;
}

/* The runtime's own interpreter takes over the process, since only it knows which wheels fit. */
static int build(const struct config *config, const char *data_directory, const char *name,
                 struct error *err)
{
    struct json recipe = json_get(json_of(&config->recipes), name);
    scoped_buf struct buf order = {0};
    scoped_free char *path = xprintf("runtimes.%s", name);
    scoped_free char *index = NULL;

    if (!recipe.text)
        return error_set(err, ERR_INVALID, "unknown_runtime",
                         "there is no recipe for '%.100s'; add it to \"runtimes\" in the file "
                         "given with --config",
                         name);
    if (recipe_index(recipe, path, &index, err) < 0 || file_make_directory(data_directory, err) < 0)
        return -1;
    tree_put(&order, NULL,
             TREE_OBJECT({"name", tree_string(name)}, {"data", tree_string(data_directory)},
                         {"mount", tree_string(RUNTIME_MOUNT)},
                         {"index", tree_string(index) ?: cJSON_CreateNull()},
                         {"packages", tree_raw(json_get(recipe, "packages"))}));
    if (hand_over(&order, err) < 0)
        return -1;
    scoped_free char *python = choose_python(config, recipe);
    execlp(python, python, "-I", "-c", embedded_text("cli/commands/runtime_build.py"), NULL);
    return error_errno(err, "the runtime needs %s on this machine, which cannot be run", python);
}

static int act(const struct args *args, struct error *err)
{
    const char *action = args->operands[0], *chosen = args_value(args, "data");
    bool building = strcmp(action, "build") == 0;
    scoped_config struct config config = {0};

    if (!building && strcmp(action, "list") != 0)
        return usage_error(err, "the action is build or list, not '%s'", action);
    if (args->operand_count != (building ? 2 : 1))
        return usage_error(err, building ? "build needs a runtime's name" : "list takes no name");
    if (building && args_value(args, "json"))
        return usage_error(err, "--json goes with list");
    scoped_free char *directory = chosen ? xstrdup(chosen) : config_default_data_directory(err);
    if (!directory || config_load(args_value(args, "config"), &config, err) < 0)
        return -1;
    return building ? build(&config, directory, args->operands[1], err)
                    : list(&config, directory, args_value(args, "json") != NULL);
}

static const struct flag flags[] = {
    {"config", "FILE", "The configuration that has the recipes"},
    {"data", "DIR", "The server's data directory"},
    {"json", NULL, "List as JSON"},
    {0},
};

const struct subcommand runtime_subcommand = {
    .name = "runtime",
    .summary = "Build or list sets of Python packages",
    .syntax.operands = "build NAME | list",
    .syntax.min_operands = 1,
    .syntax.max_operands = 2,
    .syntax.about = "Builds a runtime into the data directory, where a running server finds it,\n"
                    "or lists them. The runtime `data` (tables, charts, documents) needs no\n"
                    "configuration. Exit status: 0 done, 1 the build failed.",
    .syntax.groups = {flags},
    .act = act,
};
