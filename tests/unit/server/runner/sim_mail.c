#include "tests/unit/server/runner/sim_mail.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "server/views/render.h"
#include "tests/unit/check.h"

static bool is_message(int item)
{
    return item % 3 == 0;
}

static const char *name_of(int item)
{
    return item % 2 ? "odd" : "even";
}

bool sim_mail_write(int item, struct buf *body, char key[16])
{
    snprintf(key, 16, "mail-%d", item);
    if (is_message(item))
        buf_printf(body, "{\"text\":\"<m%d>\",\"interrupt\":%s}", item,
                   item % 2 ? "true" : "false");
    else
        buf_printf(body, "{\"name\":\"%s\",\"value\":%d}", name_of(item), item);
    return is_message(item);
}

static int count_marks(struct json text, int item)
{
    scoped_free char *mark = xprintf("<m%d>", item);
    const char *end = text.text + text.len;
    int count = 0;

    for (const char *at = text.text; (at = memmem(at, (size_t)(end - at), mark, strlen(mark)));
         at++)
        count++;
    return count;
}

void sim_mail_note_request(struct sim_mail *mail, struct json request)
{
    for (int item = 1; item <= SIM_MAIL; item++) {
        int count = count_marks(request, item);
        CHECK(count <= 1 && count >= mail->told[item]);
        mail->told[item] = count;
    }
}

/* Worked out from the events, without the mailbox that the machine goes by. */
struct audit {
    int received;
    int64_t at[SIM_MAIL + 1];
    const struct step *taker[SIM_MAIL + 1];
};

/* The oldest that has come and that no step has, or 0. */
static int next_signal(const struct audit *audit, struct json name)
{
    for (int item = 1; item <= audit->received; item++)
        if (!is_message(item) && json_is(name, name_of(item)) && !audit->taker[item])
            return item;
    return 0;
}

static void check_wait(struct audit *audit, const struct call *call, struct sim_mail_counts *counts)
{
    struct json name = json_get(call->arguments, "name"),
                result = json_get(call->outcome, "result");
    double seconds =
        json_double(json_get(call->arguments, name.text ? "timeout_seconds" : "seconds"), 0);
    int next = next_signal(audit, name);

    if (call->status == CALL_FAILED) {
        CHECK(json_is(json_get(json_get(call->outcome, "error"), "code"), "interrupted"));
        CHECK(audit->received >= 3);
        counts->interrupts++;
    } else if (json_present(result)) {
        CHECK(next && json_int(result, 0) == next && audit->at[next] <= call->wait_until);
        audit->taker[next] = call->step;
    } else {
        CHECK((double)(call->finished_at - call->started_at) >= seconds * 1000);
        CHECK(!next || audit->at[next] >= call->wait_until);
        ++*(name.text ? &counts->timeouts : &counts->sleeps);
    }
}

static void audit_events(struct audit *audit, const struct record *record,
                         struct sim_mail_counts *counts)
{
    bool stopping = false;

    for (const struct journal_event *event = record->events;
         event < record->events + record->event_count; event++) {
        const struct call *call = record_call(record, event->call);
        const struct step *step = record_step(record, event->step);
        if (event->type == EVENT_SIGNAL_RECEIVED || event->type == EVENT_MESSAGE_RECEIVED) {
            int item = ++audit->received;
            CHECK(item <= SIM_MAIL && !stopping);
            CHECK(is_message(item) ? count_marks(event->data, item) == 1
                                   : json_int(json_get(event->data, "value"), 0) == item);
            audit->at[item] = event->at;
        }
        if (event->type == EVENT_CALL_FINISHED && call->wait_seq && call->status != CALL_CANCELLED)
            check_wait(audit, call, counts);
        for (int item = 1; event->type == EVENT_STEP_FINISHED && item <= SIM_MAIL; item++) {
            if (step->killed && !stopping && audit->taker[item] == step) {
                audit->taker[item] = NULL;
                counts->put_back++;
            }
        }
        stopping |= event->type == EVENT_RUN_STOPPING;
        counts->held_answers += json_true(json_get(event->data, "answer_held"));
        counts->parkings +=
            event->type == EVENT_RUN_WAITING && json_is(json_get(event->data, "reason"), "signal");
    }
}

void sim_mail_check(const struct sim_mail *mail, const struct record *record,
                    struct sim_mail_counts *counts)
{
    struct audit audit = {0};
    scoped_buf struct buf state = {0};
    size_t untaken = 0;

    audit_events(&audit, record, counts);
    CHECK(audit.received == mail->acknowledged || audit.received == mail->acknowledged + 1);
    render_state(&state, record);
    struct json unread = json_or_null(json_get(json_of(&state), "unread_messages"));
    CHECK(record->status != RUN_SUCCEEDED || !json_present(unread));
    for (int item = 1; item <= audit.received; item++) {
        /* A step's value has the signals that its code was given. */
        for (int i = 0; !is_message(item) && i < record->step_count; i++) {
            const struct step *step = record->steps[i];
            struct json given = json_or_null(json_get(step->outcome, "result_text"));
            CHECK(count_marks(given, item) == (audit.taker[item] == step && !step->killed));
        }
        CHECK(!is_message(item) || mail->told[item] || count_marks(unread, item));
        untaken += !is_message(item) && !audit.taker[item];
        counts->signals += audit.taker[item] != NULL;
        counts->messages += mail->told[item];
        counts->unread += count_marks(unread, item);
    }
    CHECK(json_count(json_get(json_of(&state), "unread_signals")) == untaken);
}
