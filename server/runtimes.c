#include "server/runtimes.h"

#include "base/log.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/sandbox/runtime.h"

static void add_path_option(struct buf *out, const char *option, const char *path)
{
    scoped_free char *absolute = realpath(path, NULL);

    add_shell_word(out, option);
    add_shell_word(out, absolute ? absolute : path);
}

struct runtimes *runtime_catalog(const struct config *config, const char *data_directory)
{
    scoped_buf struct buf options = {0};

    if (config->path)
        add_path_option(&options, "--config", config->path);
    add_path_option(&options, "--data", data_directory);
    return runtimes_new(data_directory, json_of(&config->recipes), buf_str(&options));
}

void runtime_warn_of_outdated(struct runtimes *runtimes)
{
    scoped_tree cJSON *all = runtimes_describe(runtimes);

    tree_each (runtime, all)
        if (tree_is(TREE_GET(runtime, "status"), "outdated"))
            log_warn(NULL, "the runtime \"%s\" differs from its recipe; see reprise runtime --help",
                     runtime->string);
}
