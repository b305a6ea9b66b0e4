/* Each agent's runs, cost and time by day, as bar charts. */
#include "web/overview/overview.h"

#include "base/clock.h"
#include "storage/tables/failures.h"
#include "web/show.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define DAY_MS ((int64_t)24 * 3600 * 1000)
#define DAYS 14
#define AGENTS_SHOWN 12
#define SLOT 10 /* The width of a day, and the height of a chart, in the chart's units. */
#define HEIGHT 40.0
#define LEAST_BAR 1.5

enum measure {
    MEASURE_RUNS,
    MEASURE_COST,
    MEASURE_TIME,
};

struct agent_days {
    char *agent;
    struct agent_day days[DAYS], total;
};

struct charts {
    int64_t first_day;
    struct agent_days *agents;
    int count;
};

static void add_day(void *arg, const struct agent_day *day)
{
    struct charts *charts = arg;

    /* A clock that was set back leaves days in the future. */
    if (day->day >= charts->first_day + DAYS)
        return;
    if (!charts->count || strcmp(charts->agents[charts->count - 1].agent, day->agent) != 0)
        array_push(charts->agents, charts->count)->agent = xstrdup(day->agent);
    struct agent_days *agent = &charts->agents[charts->count - 1];
    agent->days[day->day - charts->first_day] = *day;
    agent->total.runs += day->runs;
    agent->total.failures += day->failures;
    agent->total.cost_usd += day->cost_usd;
    agent->total.ms += day->ms;
}

static double value_of(const struct agent_day *day, enum measure measure)
{
    if (day->runs <= 0)
        return 0;
    return measure == MEASURE_RUNS   ? (double)day->runs
           : measure == MEASURE_COST ? day->cost_usd
                                     : day->ms / (double)day->runs;
}

/* Writes no element. */
static void show_measure(struct html *out, const struct agent_day *day, enum measure measure)
{
    char dollars[32];

    if (measure == MEASURE_RUNS) {
        show_count(out, day->runs, "run");
        if (day->failures)
            html(out, ", {} went wrong", day->failures);
    } else if (measure == MEASURE_COST) {
        snprintf(dollars, sizeof(dollars), "%.*f", day->cost_usd > 0 && day->cost_usd < 0.1 ? 4 : 2,
                 MAX(day->cost_usd, 0));
        html(out, "${}", dollars);
    } else {
        show_duration(out, (int64_t)MIN(value_of(day, measure), (double)INT32_MAX * 1000));
        html(out, " a run");
    }
}

static void write_bar(struct html *out, const char *class, int slot, double share)
{
    double height = MAX(share * HEIGHT, LEAST_BAR);

    if (share > 0)
        html(out, "<rect class=\"{}\" x=\"{}\" y=\"{}\" width=\"{}\" height=\"{}\"/>", class,
             slot * SLOT + 1, HEIGHT - height, SLOT - 2, height);
}

static void write_chart(struct html *out, const struct agent_days *agent, int64_t first_day,
                        enum measure measure)
{
    static const char *const names[] = {"runs", "cost", "time"};
    char date[TIME_TEXT_SIZE];
    double most = 0;

    for (int i = 0; i < DAYS; i++)
        most = MAX(most, value_of(&agent->days[i], measure));
    html(out, "<figure><figcaption>");
    show_measure(out, &agent->total, measure);
    html(out,
         "</figcaption><svg viewBox=\"0 0 {} {}\" preserveAspectRatio=\"none\" role=\"img\" "
         "aria-label=\"Its {} on each day\">",
         DAYS * SLOT, (int)HEIGHT, names[measure]);
    for (int i = 0; i < DAYS; i++) {
        const struct agent_day *day = &agent->days[i];
        struct html figure = {0};
        show_measure(&figure, day, measure);
        html(out,
             "<g><title>{}: {}</title><rect class=\"day\" x=\"{}\" y=\"0\" width=\"{}\" "
             "height=\"{}\"/>",
             html_bytes(clock_format((first_day + i) * DAY_MS, date), strlen("2026-01-01")),
             day->runs ? buf_str(&figure.markup) : "no runs", i * SLOT + 1, SLOT - 2, (int)HEIGHT);
        html_free(&figure);
        if (most > 0)
            write_bar(out, names[measure], i, value_of(day, measure) / most);
        if (most > 0 && measure == MEASURE_RUNS)
            write_bar(out, "failed", i, (double)day->failures / most);
        html(out, "</g>");
    }
    html(out, "</svg></figure>");
}

static void write_agent(struct html *out, const struct agent_days *agent, int64_t first_day)
{
    if (*agent->agent)
        html(out, "<li><h3><a href=\"/runs?agent={}\">{}</a></h3>", agent->agent, agent->agent);
    else
        html(out, "<li><h3 class=\"quiet\">No stored agent</h3>");
    for (enum measure measure = MEASURE_RUNS; measure <= MEASURE_TIME; measure++)
        write_chart(out, agent, first_day, measure);
    html(out, "</li>\n");
}

int write_agent_charts(struct page *page, struct error *err)
{
    struct charts charts = {clock_unix_ms() / DAY_MS - DAYS + 1};
    struct html *out = &page->body;
    int status = failures_visit_days(page->db, page->request->caller.project, charts.first_day,
                                     AGENTS_SHOWN, add_day, &charts, err);

    html(out, "<section><h2>The last {} days, by agent</h2>", DAYS);
    if (charts.count) {
        html(out, "<ol class=\"card rows charts\">");
        for (int i = 0; i < charts.count; i++)
            write_agent(out, &charts.agents[i], charts.first_day);
        html(out, "</ol><p class=\"links\">A bar is a day in UTC, with today last. Red runs went "
                  "wrong. Each chart has its own scale.</p>");
    } else {
        html(out, "<p class=\"card quiet\">No run has ended in that time.</p>");
    }
    html(out, "</section>");
    for (int i = 0; i < charts.count; i++)
        free(charts.agents[i].agent);
    free(charts.agents);
    return status;
}
