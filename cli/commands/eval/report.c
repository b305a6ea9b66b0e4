#include "cli/commands/eval/report.h"

#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "cli/client/report.h"
#include "cli/terminal.h"

#include <inttypes.h>
#include <string.h>

#define LABEL "%-32s"
#define ARGUMENTS_WIDTH 300
#define CELL "  %18s"

static const struct figure {
    const char *key, *label, *format;
} figures[] = {
    {"steps", "Steps", "%.0f"},
    {"input_tokens", "Input tokens", "%.0f"},
    {"output_tokens", "Output tokens", "%.0f"},
    {"cost_usd", "Cost, $", "%.4f"},
    {"seconds", "Seconds", "%.1f"},
    {"writes_attempted", "Writes attempted", "%.0f"},
};

static void put_sum(struct buf *out, struct json results, const char *key)
{
    double sum = 0;
    bool known = false;

    json_each (result, results) {
        known |= json_present(json_get(result, key));
        sum += json_double(json_get(result, key), 0);
    }
    if (known)
        json_put_double(out, key, sum);
    else
        json_put_null(out, key);
}

static void put_failures(struct buf *out, struct json results)
{
    scoped_map struct map counts = {0};
    scoped_map struct map written = {0};

    json_each (result, results) {
        scoped_free char *kind = json_strdup(json_get(result, "failure"));
        if (kind)
            map_count_up(&counts, kind);
    }
    json_open(out, "failures", '{');
    json_each (result, results) {
        scoped_free char *kind = json_strdup(json_get(result, "failure"));
        if (kind && map_count_up(&written, kind) == 1)
            json_put_int(out, kind, map_count_up(&counts, kind) - 1);
    }
    json_close(out, '}');
}

void eval_summarize(struct buf *out, const char *agent, struct json results)
{
    int64_t passed = 0;

    json_each (result, results)
        passed += !json_present(json_get(result, "failure"));
    json_open(out, NULL, '{');
    json_put_str(out, "agent", agent);
    json_put_int(out, "cases", (int64_t)json_count(results));
    json_put_int(out, "passed", passed);
    for (size_t i = 0; i < countof(figures); i++)
        put_sum(out, results, figures[i].key);
    put_failures(out, results);
    json_put(out, "results", results);
    json_close(out, '}');
}

static void print_figure(struct json summaries, const struct figure *figure)
{
    printf("\n" LABEL, figure->label);
    json_each (summary, summaries) {
        struct json value = json_get(summary, figure->key);
        scoped_free char *cell = xprintf(figure->format, json_double(value, 0));
        printf(CELL, json_present(value) ? cell : "-");
    }
}

static void print_failures(struct json summaries)
{
    scoped_map struct map shown = {0};

    json_each (summary, summaries) {
        struct json failures = json_get(summary, "failures");
        json_each_member (key, unused, failures) {
            scoped_free char *kind = json_strdup(key);
            if (map_count_up(&shown, kind) > 1)
                continue;
            if (strcmp(kind, "unchecked") == 0)
                printf("\n" LABEL, "Not checked: nothing expected");
            else
                say(stdout, "\nFailed: %-24s", kind);
            json_each (column, summaries)
                printf("  %18.0f", json_double(json_get(json_get(column, "failures"), kind), 0));
        }
    }
}

static void print_differences(struct json summary, struct json result)
{
    struct json trial = json_get(result, "trial"), differences = json_get(trial, "differences");
    scoped_free char *agent = one_line(json_get(summary, "agent"), SIZE_MAX);
    scoped_free char *original = one_line(json_get(trial, "of"), SIZE_MAX);
    scoped_free char *run = one_line(json_get(result, "run"), SIZE_MAX);

    if (!json_count(differences))
        return;
    say(stdout, "\nWith %s, the writes of %s differ (trial %s; live reads: %" PRId64 ")\n", agent,
        original, run, json_int(json_get(json_get(trial, "reads"), "live"), 0));
    json_each (difference, differences) {
        struct json tried = json_get(difference, "trial");
        struct json write = json_present(tried) ? tried : json_get(difference, "original");
        scoped_free char *change = one_line(json_get(difference, "change"), SIZE_MAX);
        scoped_free char *target = one_line(json_get(difference, "target"), SIZE_MAX);
        scoped_free char *arguments = one_line(json_get(write, "arguments"), ARGUMENTS_WIDTH);
        say(stdout, " %-7s | %s(%s)\n", change, target, arguments);
        report_differences(stdout, json_get(difference, "differences"));
    }
}

void eval_print(struct json summaries)
{
    printf(LABEL, "");
    json_each (summary, summaries) {
        scoped_free char *agent = one_line(json_get(summary, "agent"), 18);
        say(stdout, CELL, agent);
    }
    printf("\n" LABEL, "Passed");
    json_each (summary, summaries) {
        double passed = json_double(json_get(summary, "passed"), 0);
        double cases = json_double(json_get(summary, "cases"), 1);
        scoped_free char *cell =
            xprintf("%.0f of %.0f (%.0f%%)", passed, cases, 100 * passed / cases);
        printf(CELL, cell);
    }
    for (size_t i = 0; i < countof(figures); i++)
        print_figure(summaries, &figures[i]);
    print_failures(summaries);
    putchar('\n');
    json_each (summary, summaries) {
        struct json results = json_get(summary, "results");
        json_each (result, results)
            print_differences(summary, result);
    }
}
