#include "server/sandbox/recipe.h"

#include "base/embedded.h"
#include "base/json/fields.h"
#include "base/json/tree.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"

#include <ctype.h>
#include <string.h>

#define MAX_RUNTIMES 256
#define MAX_PACKAGES 2000
#define MAX_REQUIREMENT 200
#define MAX_PRELOADS 100
#define MAX_MODULE_NAME 200

#define DIGITS "0123456789"
#define LOWER "abcdefghijklmnopqrstuvwxyz"
#define ALPHANUMERIC DIGITS LOWER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define PACKAGE_CHARACTERS ALPHANUMERIC "._-"

bool recipe_name_valid(const char *name)
{
    return strspn(name, DIGITS LOWER) > 0 && !name[strspn(name, DIGITS LOWER "_-")] &&
           strlen(name) < RUNTIME_NAME_SIZE;
}

/* NAME[EXTRAS]==VERSION, in which pip can see no option, URL, path or range. */
static bool is_pinned(const char *text)
{
    if (!strspn(text, ALPHANUMERIC) || strlen(text) > MAX_REQUIREMENT)
        return false;
    text += strspn(text, PACKAGE_CHARACTERS);
    if (*text == '[') {
        text += 1 + strspn(text + 1, PACKAGE_CHARACTERS ",");
        if (*text != ']')
            return false;
        text++;
    }
    if (strncmp(text, "==", 2) != 0 || !strspn(text + 2, DIGITS))
        return false;
    return !text[2 + strspn(text + 2, ALPHANUMERIC ".!+")];
}

static int check_packages(struct json recipe, const char *path, struct error *err)
{
    struct json packages = {0};

    if (field_require(recipe, path, "packages", err) < 0 ||
        field_get(recipe, path, "packages", JSON_ARRAY, &packages, err) < 0)
        return -1;
    if (json_count(packages) > MAX_PACKAGES)
        return error_field(err, "invalid_field", path, "packages", "may have at most %d entries",
                           MAX_PACKAGES);
    json_each (item, packages) {
        scoped_free char *text = json_strdup(item);
        if (!text || !is_pinned(text))
            return error_field(err, "invalid_field", path, "packages",
                               "%.*s is not of the form \"NAME==VERSION\"; ranges, markers, URLs, "
                               "paths and options are not allowed",
                               item.len < MAX_REQUIREMENT ? (int)item.len : MAX_REQUIREMENT,
                               item.text);
    }
    return 0;
}

static int check_preload(struct json recipe, const char *path, struct error *err)
{
    struct json modules = {0};

    if (field_get(recipe, path, "preload", JSON_ARRAY, &modules, err) < 0)
        return -1;
    if (json_count(modules) > MAX_PRELOADS)
        return error_field(err, "invalid_field", path, "preload", "may have at most %d entries",
                           MAX_PRELOADS);
    json_each (item, modules) {
        scoped_free char *name = json_strdup(item);
        if (!name || !strspn(name, ALPHANUMERIC "_") || name[strspn(name, ALPHANUMERIC "_.")] ||
            strlen(name) > MAX_MODULE_NAME)
            return error_field(err, "invalid_field", path, "preload",
                               "%.*s is not a module's name, such as \"scipy.stats\"",
                               item.len < MAX_MODULE_NAME ? (int)item.len : MAX_MODULE_NAME,
                               item.text);
    }
    return 0;
}

static bool is_version(const char *text)
{
    return strncmp(text, "3.", 2) == 0 && text[2] && !text[2 + strspn(text + 2, DIGITS)];
}

static bool is_index(const char *url)
{
    for (const char *at = url; *at; at++)
        if (!isgraph((unsigned char)*at))
            return false;
    return strncmp(url, "https://", strlen("https://")) == 0 ||
           strncmp(url, "http://", strlen("http://")) == 0;
}

int recipe_index(struct json recipe, const char *path, char **url, struct error *err)
{
    if (field_secret(recipe, path, "index", url, err) < 0)
        return -1;
    if (*url && !is_index(*url))
        return error_field(err, "invalid_field", path, "index", "must be an http or https URL");
    return 0;
}

static int check_recipe(struct json name_string, struct json recipe, struct error *err)
{
    scoped_free char *name = json_strdup(name_string);
    scoped_free char *path = xprintf("runtimes.%s", name);
    scoped_free char *python = NULL;
    scoped_free char *index = NULL;

    if (!recipe_name_valid(name))
        return error_field(err, "invalid_field", "runtimes", name,
                           "a name is up to 64 lower-case letters, digits, '-' and '_', and starts "
                           "with a letter or a digit");
    if (fields_check(recipe, path, FIELDS("python", "packages", "index", "preload"), err) < 0 ||
        check_preload(recipe, path, err) < 0 || field_str(recipe, path, "python", &python, err) < 0)
        return -1;
    if (python && *python != '/' && !is_version(python))
        return error_field(err, "invalid_field", path, "python",
                           "must be a version such as \"3.12\", or an absolute path");
    /* Only a build needs to be able to read a secret index. */
    if (json_type(json_get(recipe, "index")) != JSON_OBJECT &&
        recipe_index(recipe, path, &index, err) < 0)
        return -1;
    return check_packages(recipe, path, err);
}

static int check_names(struct json config, struct error *err)
{
    scoped_map struct map seen = {0};

    if (json_count(config) > MAX_RUNTIMES)
        return error_field(err, "invalid_field", "", "runtimes", "may have at most %d members",
                           MAX_RUNTIMES);
    json_each_member (key, unused, config) {
        scoped_free char *name = json_strdup(key);
        if (map_count_up(&seen, name) > 1)
            return error_field(err, "duplicate_field", "runtimes", name, "is given twice");
    }
    return 0;
}

int recipes_read(struct json config, struct buf *recipes, struct error *err)
{
    const char *data = embedded_text("server/sandbox/recipes/data.json");
    scoped_buf struct buf shipped = {0};

    if (check_names(config, err) < 0)
        return -1;
    tree_put(&shipped, NULL,
             TREE_OBJECT({"data", TREE_OBJECT({"packages", cJSON_Parse(data)},
                                              {"preload", cJSON_Parse("[\"pandas\"]")})}));
    json_put_merged(recipes, NULL, json_of(&shipped), config);
    json_each_member (name, recipe, json_of(recipes))
        if (check_recipe(name, recipe, err) < 0)
            return -1;
    return 0;
}
