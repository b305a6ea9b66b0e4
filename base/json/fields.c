#include "base/json/fields.h"

#include "base/file.h"
#include "base/mem.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#define SECRET_MAX (64 * KIB)

int choice_index(struct json value, const char *const *choices)
{
    for (int i = 0; choices[i]; i++)
        if (json_is(value, choices[i]))
            return i;
    return -1;
}

static char *join(const char *const *names)
{
    struct buf list = {0};

    for (size_t i = 0; names[i]; i++)
        buf_printf(&list, "%s%s", i ? ", " : "", names[i]);
    return buf_take(&list);
}

int fields_check(struct json object, const char *path, const char *const *known, struct error *err)
{
    uint64_t seen = 0;
    char name[80];

    if (json_present(object) && json_type(object) != JSON_OBJECT)
        return error_field(err, "invalid_field", path, NULL, "expected an object, not %s",
                           json_type_name(json_type(object)));
    json_each_member (key, item, object) {
        int index = choice_index(key, known);
        if (index < 0) {
            scoped_free char *list = join(known);
            return error_field(err, "unknown_field", path, json_copy(key, name, sizeof(name)),
                               "unknown field; the fields here are: %s", list);
        }
        if (seen & 1ULL << index)
            return error_field(err, "duplicate_field", path, known[index], "appears twice");
        seen |= 1ULL << index;
    }
    return 0;
}

int field_require(struct json object, const char *path, const char *key, struct error *err)
{
    if (json_present(json_get(object, key)))
        return 0;
    return error_field(err, "missing_field", path, key, "is required");
}

int field_get(struct json object, const char *path, const char *key, enum json_type type,
              struct json *out, struct error *err)
{
    struct json value = json_get(object, key);

    if (!json_present(value))
        return 0;
    if (json_type(value) != type)
        return error_field(err, "invalid_field", path, key, "expected %s, not %s",
                           json_type_name(type), json_type_name(json_type(value)));
    *out = value;
    return 0;
}

int field_int(struct json object, const char *path, const char *key, int64_t min, int64_t max,
              int64_t *out, struct error *err)
{
    struct json value = json_get(object, key);
    int64_t number = json_int(value, INT64_MIN);

    if (!json_present(value))
        return 0;
    if (number == INT64_MIN || number < min || number > max)
        return error_field(err, "invalid_field", path, key,
                           "expected a whole number from %" PRId64 " to %" PRId64, min, max);
    *out = number;
    return 0;
}

int field_double(struct json object, const char *path, const char *key, double min, double max,
                 double *out, struct error *err)
{
    struct json value = json_get(object, key);
    double number = json_double(value, 0);

    if (!json_present(value))
        return 0;
    if (json_type(value) != JSON_NUMBER || number < min || number > max)
        return error_field(err, "invalid_field", path, key, "expected a number from %g to %g", min,
                           max);
    *out = number;
    return 0;
}

int field_bool(struct json object, const char *path, const char *key, bool *out, struct error *err)
{
    struct json value = {0};

    if (field_get(object, path, key, JSON_BOOL, &value, err) < 0)
        return -1;
    if (value.text)
        *out = json_true(value);
    return 0;
}

int field_str(struct json object, const char *path, const char *key, char **out, struct error *err)
{
    struct json value = {0};

    if (field_get(object, path, key, JSON_STRING, &value, err) < 0)
        return -1;
    if (value.text) {
        free(*out);
        *out = json_strdup(value);
    }
    return 0;
}

int field_choice(struct json object, const char *path, const char *key, const char *const *choices,
                 int *out, struct error *err)
{
    struct json value = json_get(object, key);
    int index = choice_index(value, choices);

    if (!json_present(value))
        return 0;
    if (index < 0) {
        scoped_free char *list = join(choices);
        return error_field(err, "invalid_field", path, key, "expected one of: %s", list);
    }
    *out = index;
    return 0;
}

static int read_secret(struct json source, struct buf *secret, struct error *err)
{
    scoped_free char *variable = json_strdup(json_get(source, "env"));
    scoped_free char *file = json_strdup(json_get(source, "file"));

    if (json_type(source) == JSON_STRING) {
        json_decode(source, secret);
        return 0;
    }
    if (json_count(source) != 1 || (!variable && !file))
        return error_set(err, ERR_INVALID, "invalid_field",
                         "expected a string, {\"env\": NAME} or {\"file\": PATH}");
    if (file)
        return file_read(file, SECRET_MAX, secret, err);
    const char *value = getenv(variable);
    if (!value)
        return error_set(err, ERR_INVALID, "invalid_field",
                         "the environment variable %s is not set", variable);
    buf_puts(secret, value);
    return 0;
}

int field_secret(struct json object, const char *path, const char *key, char **out,
                 struct error *err)
{
    struct json source = json_get(object, key);
    scoped_buf struct buf secret = {0};

    if (!json_present(source))
        return 0;
    if (read_secret(source, &secret, err) < 0)
        return error_field(err, "invalid_field", path, key, "%s", err->message);
    if (strncmp(buf_str(&secret), "\xEF\xBB\xBF", 3) == 0)
        buf_drop(&secret, 3);
    buf_drop(&secret, strspn(buf_str(&secret), " \t\r\n"));
    while (secret.len && isspace((unsigned char)secret.data[secret.len - 1]))
        buf_truncate(&secret, secret.len - 1);
    for (size_t i = 0; i < secret.len; i++)
        if (iscntrl((unsigned char)secret.data[i]))
            return error_field(err, "invalid_field", path, key,
                               "the secret holds a line break or a control character");
    free(*out);
    *out = buf_take(&secret);
    return 0;
}

bool is_python_name(const char *name)
{
    static const char *const keywords[] = {
        "False", "None",     "True",  "and",    "as",   "assert", "async",  "await",    "break",
        "class", "continue", "def",   "del",    "elif", "else",   "except", "finally",  "for",
        "from",  "global",   "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",
        "or",    "pass",     "raise", "return", "try",  "while",  "with",   "yield",
    };

    if (!*name || isdigit((unsigned char)*name) || strlen(name) > 128)
        return false;
    for (const char *at = name; *at; at++)
        if (!isalnum((unsigned char)*at) && *at != '_')
            return false;
    for (size_t i = 0; i < countof(keywords); i++)
        if (strcmp(name, keywords[i]) == 0)
            return false;
    return true;
}
