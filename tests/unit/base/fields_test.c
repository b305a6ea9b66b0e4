#include "base/file.h"
#include "base/json/fields.h"
#include "base/mem.h"
#include "tests/unit/check.h"

#include <unistd.h>

struct settings {
    int64_t count;
    double ratio;
    bool on;
    int mode;
    char *name;
    char *key;
};

static int read_settings(const char *text, struct settings *out, struct error *err)
{
    struct json object;

    CHECK(json_parse(text, strlen(text), &object, err) == 0);
    if (fields_check(object, "p", FIELDS("count", "ratio", "on", "mode", "name", "key"), err) < 0 ||
        field_int(object, "p", "count", 1, 10, &out->count, err) < 0 ||
        field_double(object, "p", "ratio", 0, 1, &out->ratio, err) < 0 ||
        field_bool(object, "p", "on", &out->on, err) < 0 ||
        field_choice(object, "p", "mode", FIELDS("slow", "fast"), &out->mode, err) < 0 ||
        field_secret(object, "p", "key", &out->key, err) < 0 ||
        field_require(object, "p", "name", err) < 0)
        return -1;
    return field_str(object, "p", "name", &out->name, err);
}

static void test_values_and_defaults(void)
{
    struct settings got = {.count = 3, .ratio = 0.5, .on = true};
    struct error err;

    CHECK(read_settings("{\"name\": \"a\", \"count\": null}", &got, &err) == 0);
    CHECK(got.count == 3 && got.ratio == 0.5 && got.on && got.mode == 0 && !got.key);
    CHECK(read_settings("{\"name\": \"b\", \"count\": 10, \"ratio\": 1, \"on\": false,"
                        " \"mode\": \"fast\"}",
                        &got, &err) == 0);
    CHECK(got.count == 10 && got.ratio == 1 && !got.on && got.mode == 1);
    CHECK_STR(got.name, "b");
    free(got.name);
}

static void test_faults_name_their_field(void)
{
    static const char *const cases[][3] = {
        {"[]", "invalid_field", "p"},
        {"{}", "missing_field", "p.name"},
        {"{\"name\": null}", "missing_field", "p.name"},
        {"{\"name\": 1}", "invalid_field", "p.name"},
        {"{\"nmae\": 1}", "unknown_field", "p.nmae"},
        {"{\"on\": true, \"\\u006fn\": true}", "duplicate_field", "p.on"},
        {"{\"count\": 0}", "invalid_field", "p.count"},
        {"{\"count\": 11}", "invalid_field", "p.count"},
        {"{\"count\": 1.5}", "invalid_field", "p.count"},
        {"{\"count\": \"1\"}", "invalid_field", "p.count"},
        {"{\"count\": 18446744073709551617}", "invalid_field", "p.count"},
        {"{\"ratio\": 1.01}", "invalid_field", "p.ratio"},
        {"{\"ratio\": 1e999}", "invalid_field", "p.ratio"},
        {"{\"ratio\": true}", "invalid_field", "p.ratio"},
        {"{\"on\": 1}", "invalid_field", "p.on"},
        {"{\"mode\": \"Fast\"}", "invalid_field", "p.mode"},
        {"{\"key\": \"a\\r\\nHeader: b\"}", "invalid_field", "p.key"},
        {"{\"key\": {\"env\": \"FIELDS_TEST_UNSET\"}}", "invalid_field", "p.key"},
        {"{\"key\": {\"env\": \"PATH\", \"file\": \"b\"}}", "invalid_field", "p.key"},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        struct settings got = {0};
        struct error err;
        CHECK(read_settings(cases[i][0], &got, &err) < 0);
        CHECK_STR(err.code, cases[i][1]);
        CHECK_STR(err.field, cases[i][2]);
    }
}

static void check_secret(const char *source, const char *want)
{
    scoped_free char *text = xprintf("{\"name\": \"a\", \"key\": %s}", source);
    struct settings got = {0};
    struct error err;

    CHECK(read_settings(text, &got, &err) == 0);
    CHECK_STR(got.key, want);
    free(got.key);
    free(got.name);
}

static void test_secrets(void)
{
    static const char saved[] = "\xEF\xBB\xBFsaved\r\n";
    char path[] = "/tmp/reprise-fields-XXXXXX";
    scoped_fd int fd = mkstemp(path);
    scoped_free char *source = xprintf("{\"file\": \"%s\"}", path);

    CHECK(fd >= 0 && file_write_all(fd, saved, strlen(saved)) == 0);
    check_secret(source, "saved");
    unlink(path);
    CHECK(setenv("FIELDS_TEST_KEY", " set\n", 1) == 0);
    check_secret("{\"env\": \"FIELDS_TEST_KEY\"}", "set");
    check_secret("\"given\"", "given");
}

static void test_python_names(void)
{
    static const char *const refused[] = {"", "1a", "a-b", "a b", "é", "class", "None"};

    CHECK(is_python_name("_a1") && is_python_name("match"));
    for (size_t i = 0; i < countof(refused); i++)
        CHECK(!is_python_name(refused[i]));
}

int main(void)
{
    test_values_and_defaults();
    test_faults_name_their_field();
    test_secrets();
    test_python_names();
}
