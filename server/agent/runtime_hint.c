#include "server/agent/runtime_hint.h"

#include "base/mem.h"

#include <ctype.h>
#include <string.h>

#define MISSING "No module named '"
#define MAX_MODULE 100

/* Modules whose package is not called NAME, pyNAME or python-NAME. */
static const char *const packages[][2] = {
    {"PIL", "pillow"},
    {"mpl_toolkits", "matplotlib"},
    {"pylab", "matplotlib"},
    {"sklearn", "scikit-learn"},
    {"skimage", "scikit-image"},
    {"bs4", "beautifulsoup4"},
    {"cv2", "opencv-python"},
    {"cv2", "opencv-python-headless"},
    {"fitz", "pymupdf"},
    {"fpdf", "fpdf2"},
    {"psycopg2", "psycopg2-binary"},
    {"Crypto", "pycryptodome"},
    {"pdfminer", "pdfminer.six"},
};

/* `requirement` is NAME==VERSION. Neither case nor the kind of separator counts. */
static bool is_named(const char *requirement, const char *prefix, const char *name)
{
    if (strncasecmp(requirement, prefix, strlen(prefix)) != 0)
        return false;
    const char *at = requirement + strlen(prefix);
    for (; *name && *at; name++, at++)
        if (tolower((unsigned char)*at) != tolower((unsigned char)*name) &&
            !(strchr("-_.", *at) && strchr("-_.", *name)))
            return false;
    return !*name && (*at == '=' || *at == '[');
}

static bool provides(struct json recipe, const char *module)
{
    struct json requirements = json_get(recipe, "packages");

    json_each (item, requirements) {
        scoped_free char *requirement = json_strdup(item);
        if (is_named(requirement, "", module) || is_named(requirement, "py", module) ||
            is_named(requirement, "python-", module))
            return true;
        for (size_t i = 0; i < countof(packages); i++)
            if (strcmp(module, packages[i][0]) == 0 && is_named(requirement, "", packages[i][1]))
                return true;
    }
    return false;
}

void runtime_hint_add(struct buf *message, const struct catalog *catalog, struct json current)
{
    const char *start = strstr(buf_str(message), MISSING);

    if (!start)
        return;
    start += strlen(MISSING);
    /* A name with a dot is missing from a package that is there. */
    size_t len = strcspn(start, "'.");
    if (len > MAX_MODULE || start[len] != '\'')
        return;
    scoped_free char *module = xmemdup(start, len);
    json_each_member (key, recipe, catalog->recipes) {
        scoped_free char *name = json_strdup(key);
        if (json_is(current, name) || !catalog_has_runtime(catalog, name) ||
            !provides(recipe, module))
            continue;
        buf_printf(message,
                   RUNTIME_HINT_START ": give the agent \"runtime\": \"%s\", once the operator has "
                                      "run `reprise runtime build %s`",
                   name, name);
        return;
    }
}
