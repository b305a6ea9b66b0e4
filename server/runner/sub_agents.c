/* Orders and reports can both be repeated harmlessly, and a parent repeats its order whenever it is
 * read, so neither is durable. Each is made from the record in memory. */
#include "server/runner/internal.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/sub_agent_writes.h"

#include <stdio.h>
#include <string.h>

void sub_agents_fill_order(const struct loaded_run *parent, struct input *input)
{
    const struct environment *env = &parent->runner->env;
    scoped_buf struct buf number = {0};
    struct error err;

    json_put_int(&number, NULL, input->call->number);
    input->record = origin_sub_agent(&(struct origin){.id = input->call->sub_agent,
                                                      .at = env->clock->unix_ms(env->arg),
                                                      .body = json_of(&number),
                                                      .catalog = machine_catalog(parent->machine),
                                                      .source = parent->record},
                                     &err);
    /* That matters only if the sub-agent does not exist yet. */
    if (!input->record)
        input->error = err;
    machine_list_interrupts(parent->machine, &input->data);
}

void sub_agents_send_order(struct loaded_run *parent, struct input *input)
{
    struct input *order = input_new(INPUT_ORDER, NULL, json_of(&input->data));

    order->record = input->record;
    order->error = input->error;
    order->cancel = input->cancel;
    order->queue = parent->queue;
    order->credentials = credentials_hold(custody_of(parent));
    input->record = NULL;
    snprintf(order->parent, sizeof(order->parent), "%s", parent->id);
    runner_submit(parent->runner, input->call->sub_agent, parent->queue->project, order);
}

void sub_agents_report(struct loaded_run *run, const char *parent)
{
    if (!record_ended(run->record) || run->durable < run->record->event_count)
        return;
    struct input *input = input_new(INPUT_MAKE_REPORT, NULL, (struct json){0});
    snprintf(input->parent, sizeof(input->parent), "%s", parent);
    scheduler_post(run, input);
}

/* `cause` is NULL if it gave an answer. */
static void open_report(struct buf *report, const char *run, const char *cause, bool damaged)
{
    json_open(report, NULL, '{');
    json_put_str(report, "child", run);
    json_put_str(report, "status", cause ? "failed" : "succeeded");
    if (!cause)
        return;
    scoped_free char *message = xprintf("The sub-agent failed: %s", cause);
    json_open(report, "error", '{');
    json_put_str(report, "code", damaged ? "journal_damaged" : "agent_failed");
    json_put_str(report, "message", message);
    json_close(report, '}');
}

void sub_agents_fill_report(const struct loaded_run *run, struct input *input)
{
    const struct record *record = run->record;
    struct json answer = json_get(record->finished, "answer");
    struct json error = json_get(record->finished, "error");
    /* A best-effort answer is what the sub-agent was set up to give. */
    bool answered = record->status == RUN_SUCCEEDED || json_present(answer);
    scoped_buf struct buf cause = {0};

    json_decode(json_get(error, "message"), &cause);
    sub_agent_describe_writes(&cause, record);
    open_report(&input->data, record->id, answered ? NULL : buf_str(&cause),
                json_is(json_get(error, "code"), "journal_damaged"));
    if (answered)
        json_put(&input->data, "result", answer);
    usage_write(&input->data, "usage", &record->usage);
    sub_agent_put_writes(&input->data, record);
    json_close(&input->data, '}');
}

void sub_agents_send_report(struct loaded_run *run, struct input *input)
{
    runner_submit(run->runner, input->parent, run->queue->project,
                  input_new(INPUT_REPORT, NULL, json_of(&input->data)));
}

void sub_agents_refuse(struct loaded_run *run, const char *parent,
                       const struct project_queue *queue, const struct error *why)
{
    struct input *report = input_new(INPUT_REPORT, NULL, (struct json){0});

    open_report(&report->data, run->id, why->message, strcmp(why->code, "journal_damaged") == 0);
    json_close(&report->data, '}');
    runner_submit(run->runner, parent, queue->project, report);
}
