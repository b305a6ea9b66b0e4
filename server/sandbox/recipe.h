/* What runtimes are built from: the configuration's "runtimes", over the recipes that we ship. */
#pragma once

#include "base/json/json.h"

#define RUNTIME_NAME_SIZE 65

/* Whether `name` is a runtime's name, and so safe in a path and a command. */
bool recipe_name_valid(const char *name);
/* Checks `config`, the "runtimes" object, which may be absent. Writes an object that has, by name,
 * every recipe whole: {"packages", "python"?, "index"?, "preload"?}. */
int recipes_read(struct json config, struct buf *recipes, struct error *err);
/* A recipe's index, which may be given as a secret is, for the caller to free. Leaves `*url` NULL
 * if there is none. `path` is where the recipe stands, for errors. */
int recipe_index(struct json recipe, const char *path, char **url, struct error *err);
