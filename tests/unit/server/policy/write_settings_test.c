/* Whose setting holds for a write, and what a reply then comes to. */
#include "server/policy/tool_outcome.h"

#include "base/mem.h"
#include "tests/unit/check.h"

#define HOUR_MS ((int64_t)3600 * 1000)

static struct json parsed(const char *text)
{
    struct json value;
    struct error err;

    CHECK(json_parse(text, strlen(text), &value, &err) == 0);
    return value;
}

static void test_tools(void)
{
    struct json plain = parsed("{}");
    struct json full = parsed("{\"idempotent\":true,\"idempotency_window_seconds\":1.5,"
                              "\"identity\":[\"a\"],\"identity_scope\":\"project\"}");
    struct write_settings both = write_settings_of_tool(full, full);
    struct write_settings gained = write_settings_of_tool(plain, full);
    struct write_settings lost = write_settings_of_tool(full, plain);

    CHECK(both.idempotent && both.window_ms == 1500 && both.project_scope);
    CHECK(!gained.idempotent && gained.project_scope && json_count(gained.identity) == 1);
    CHECK(!lost.idempotent && !lost.project_scope && !lost.identity.text);
    CHECK(lost.window_ms == 23 * HOUR_MS);
    CHECK(!write_settings_of_tool(full, (struct json){0}).idempotent);
}

static struct write_settings of_host(const char *origin, const char *method)
{
    static const char ceiling[] =
        "[{\"host\":\"*\",\"idempotency_window_seconds\":1},"
        "{\"host\":\"a.pay.test\",\"idempotency_window_seconds\":3,\"idempotent\":false},"
        "{\"host\":\"*.pay.test\",\"idempotency_window_seconds\":2},"
        "{\"host\":\"a.pay.test:443\",\"idempotency_window_seconds\":4},"
        "{\"host\":\"a.pay.test:443\",\"methods\":[\"PUT\"],\"idempotency_window_seconds\":5}]";
    static const char hosts[] = "[\"mail.test\",{\"host\":\"*.pay.test\",\"idempotent\":true,"
                                "\"idempotency_window_seconds\":9}]";
    scoped_free char *target = xprintf("\"%s\"", origin);
    scoped_free char *arguments = xprintf("{\"method\":\"%s\"}", method);

    return write_settings_of_host(parsed(target), parsed(arguments), parsed(hosts),
                                  parsed(ceiling));
}

static void test_hosts(void)
{
    CHECK(of_host("https://mail.test", "POST").window_ms == 1000);
    CHECK(of_host("https://b.pay.test", "POST").window_ms == 2000);
    CHECK(of_host("http://a.pay.test", "POST").window_ms == 3000);
    CHECK(of_host("https://a.pay.test", "POST").window_ms == 4000);
    CHECK(of_host("https://a.pay.test", "PUT").window_ms == 5000);
    CHECK(of_host("https://b.pay.test", "POST").idempotent);
    CHECK(!of_host("https://a.pay.test", "POST").idempotent);
    CHECK(!of_host("https://mail.test", "POST").idempotent);
}

static void test_statuses(void)
{
    static const struct {
        int status;
        enum write_outcome of_tool, of_host;
    } cases[] = {
        {0, WRITE_UNKNOWN, WRITE_UNKNOWN},   {200, WRITE_DONE, WRITE_DONE},
        {204, WRITE_DONE, WRITE_DONE},       {301, WRITE_UNKNOWN, WRITE_DONE},
        {303, WRITE_UNKNOWN, WRITE_DONE},    {304, WRITE_UNKNOWN, WRITE_UNKNOWN},
        {307, WRITE_REFUSED, WRITE_REFUSED}, {308, WRITE_REFUSED, WRITE_REFUSED},
        {409, WRITE_REFUSED, WRITE_REFUSED}, {500, WRITE_UNKNOWN, WRITE_UNKNOWN},
        {501, WRITE_REFUSED, WRITE_REFUSED}, {503, WRITE_UNKNOWN, WRITE_UNKNOWN},
        {524, WRITE_UNKNOWN, WRITE_UNKNOWN},
    };

    for (size_t i = 0; i < countof(cases); i++) {
        CHECK(write_outcome_of_status(cases[i].status, false) == cases[i].of_tool);
        CHECK(write_outcome_of_status(cases[i].status, true) == cases[i].of_host);
    }
}

static void test_declared_outcomes(void)
{
    struct write_settings none = {0};
    struct write_settings declared = {.refusal_statuses = parsed("[502]"), .errors_in_doubt = true};
    struct tool_outcome gateway = {TOOL_UNKNOWN, .http_status = 502};
    struct tool_outcome own = {TOOL_FAILED, .write = WRITE_REFUSED, .own_error = true};
    struct tool_outcome unsent = {TOOL_FAILED, .write = WRITE_REFUSED};

    CHECK(write_outcome_of(&gateway, &none) == WRITE_UNKNOWN);
    CHECK(tool_status_of(&gateway, &none) == TOOL_UNKNOWN);
    CHECK(write_outcome_of(&gateway, &declared) == WRITE_REFUSED);
    CHECK(tool_status_of(&gateway, &declared) == TOOL_FAILED);
    gateway.result = parsed("{\"status\":502}");
    CHECK(tool_status_of(&gateway, &declared) == TOOL_SUCCEEDED);
    CHECK(write_outcome_of(&own, &none) == WRITE_REFUSED);
    CHECK(write_outcome_of(&own, &declared) == WRITE_UNKNOWN);
    CHECK(tool_status_of(&own, &declared) == TOOL_FAILED);
    CHECK(write_outcome_of(&unsent, &declared) == WRITE_REFUSED);
}

int main(void)
{
    test_tools();
    test_hosts();
    test_statuses();
    test_declared_outcomes();
    return 0;
}
