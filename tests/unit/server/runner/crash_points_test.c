/* Generated runs, with their replays and forks, each crashed at every boundary between events. Some
 * sleep and wait for signals, while their caller sends those, and messages, and perhaps cancels. */
#include "base/json/write.h"
#include "tests/unit/check.h"
#include "tests/unit/server/runner/crash_world.h"

#define PROGRAMS 10 /* scripts/test simulation tries many more. */

static struct {
    int runs, crashes, losses, doubts, approvals, resends, killed, reused, cancelled;
} totals;

static struct record *run(struct crash_outside *outside, origin_function *make, struct json body,
                          const struct record *source, int64_t crash_at)
{
    struct crash_outside before = *outside;
    struct record *record = crash_run(outside, make, body, source, crash_at);

    totals.runs++;
    totals.crashes += outside->crashes - before.crashes;
    totals.losses += outside->losses - before.losses;
    totals.doubts += outside->doubts - before.doubts;
    totals.approvals += outside->approvals - before.approvals;
    totals.resends += outside->resends - before.resends;
    totals.killed += record->killed_steps;
    for (int i = 0; make != origin_replay && i < record->call_count; i++)
        totals.reused += record->calls[i]->from_journal && !record->calls[i]->step->from_journal;
    return record;
}

static void check_same_end(const struct record *got, const struct record *wanted)
{
    if (got->status != wanted->status)
        fprintf(stderr, "%.*s\n", (int)got->finished.len, got->finished.text);
    CHECK(got->status == wanted->status && got->step_count == wanted->step_count);
    CHECK(json_same(json_get(got->finished, "answer"), json_get(wanted->finished, "answer")));
}

/* Returns the run without a crash, and leaves `outside` as that run left it. */
static struct record *crash_everywhere(struct crash_outside *outside, origin_function *make,
                                       struct json body, const struct record *source)
{
    struct crash_outside start = *outside;
    struct record *calm = run(outside, make, body, source, 0);

    for (int64_t events = 1; events < calm->event_count; events++) {
        struct crash_outside again = start;
        scoped_record struct record *crashed = run(&again, make, body, source, events);
        CHECK(again.crashes > start.crashes);
        check_same_end(crashed, calm);
        CHECK(
            json_same(json_get(crashed->finished, "verdict"), json_get(calm->finished, "verdict")));
        CHECK(memcmp(again.writes, outside->writes, sizeof(again.writes)) == 0);
    }
    return calm;
}

static void check_replay(struct crash_outside outside, const struct record *original)
{
    int requests = outside.model_requests + outside.tool_requests;
    scoped_record struct record *replay =
        crash_everywhere(&outside, origin_replay, (struct json){0}, original);

    check_same_end(replay, original);
    CHECK(json_is(json_get(replay->finished, "verdict"),
                  original->killed_steps ? "inconclusive" : "identical"));
    CHECK(outside.model_requests + outside.tool_requests == requests);
}

static bool rewords_a_write(const struct sim_program *program, int from_step)
{
    for (const struct sim_step *step = &program->steps[from_step - 1];
         step < program->steps + program->step_count; step++)
        for (int thread = 0; thread < SIM_THREADS; thread++)
            for (const struct sim_call *call = step->threads[thread]; call->target; call++)
                if (step->reads_clock && strcmp(call->target, "lookup") != 0)
                    return true;
    return false;
}

/* A fork reaches the same answer on recorded writes, or asks where a new reading rewords one. */
static void check_fork(struct crash_outside outside, const struct record *original)
{
    int from_step = 1 + (int)draw(&outside.seed, (uint32_t)original->step_count);
    scoped_buf struct buf body = {0};

    buf_printf(&body, "{\"from_step\":%d,\"agent\":{\"policy\":{\"approval\":\"never\"}}}",
               from_step);
    outside.approves = false;
    if (rewords_a_write(outside.program, from_step)) {
        scoped_record struct record *fork = run(&outside, origin_fork, json_of(&body), original, 0);
        CHECK(fork->status == RUN_CANCELLED);
    } else {
        scoped_record struct record *fork =
            crash_everywhere(&outside, origin_fork, json_of(&body), original);
        check_same_end(fork, original);
    }
}

static void check_program(uint64_t seed)
{
    static const char *const approvals[] = {"never", "never", "writes", "every_step"};
    struct sim_program program;
    scoped_buf struct buf body = {0};

    sim_program_generate(&program, &seed);
    buf_printf(&body,
               "{\"task\":\"simulate\",\"agent\":{\"tools\":[\"charge\",\"upsert\",\"lookup\"],"
               "\"policy\":{\"approval\":\"%s\"}}}",
               approvals[draw(&seed, 4)]);
    struct crash_outside outside = {&program, seed, .now = 1000000, .approves = true};
    scoped_record struct record *original =
        crash_everywhere(&outside, origin_create, json_of(&body), NULL);

    CHECK(original->status == RUN_SUCCEEDED && original->step_count == program.step_count);
    for (int i = 0; i < original->call_count; i++) {
        const struct call *call = original->calls[i];
        CHECK(outside.writes[json_int(json_get(call->arguments, "name"), 0)] == call->write);
    }
    check_replay(outside, original);
    check_fork(outside, original);
}

/* Few generated programs do this. */
static const struct sim_program killed_with_signals = {
    2,
    {{{{{"wait_for_signal", 4}, {"charge", 0}}, {{"wait_for_signal", 9}}}, .ending = SIM_HANGS},
     {{{{"wait_for_signal", 4}, {"charge", 0}}, {{"wait_for_signal", 9}}}}}};

static void check_waits(uint64_t seed, struct sim_mail_counts *counts)
{
    bool cancels = seed % 9 == 3, is_killed = seed == 6;
    struct sim_program program;
    scoped_buf struct buf body = {0};

    sim_program_generate(&program, &seed);
    sim_program_add_waits(&program, &seed);
    if (is_killed)
        program = killed_with_signals;
    buf_printf(
        &body,
        "{\"task\":\"simulate\",\"agent\":{\"tools\":[\"charge\",\"sleep\",\"wait_for_signal\"],"
        "\"policy\":{\"approval\":\"%s\",\"run_wall_seconds\":86400}}}",
        draw(&seed, 3) ? "never" : "writes");
    const struct crash_outside start = {
        &program, seed, .now = 1000000, .approves = true, .sends_mail = true, .cancels = cancels};

    for (int64_t crash_at = 0, events = 1; crash_at < events; crash_at++) {
        struct crash_outside outside = start;
        scoped_record struct record *record =
            run(&outside, origin_create, json_of(&body), NULL, crash_at);
        if (record->status == RUN_FAILED)
            fprintf(stderr, "%.*s\n", (int)record->finished.len, record->finished.text);
        CHECK(record->status == RUN_SUCCEEDED ||
              (start.cancels && record->status == RUN_CANCELLED));
        CHECK(!crash_at || outside.crashes);
        /* Each crash takes an hour, and mail that comes after one must not have that charged. */
        CHECK(record->status != RUN_SUCCEEDED || record->active_ms < 3600000);
        sim_mail_check(&outside.mail, record, counts);
        totals.cancelled += record->status == RUN_CANCELLED;
        if (crash_at)
            continue;
        events = record->event_count;
        outside.sends_mail = false;
        if (record->status == RUN_SUCCEEDED)
            check_replay(outside, record);
    }
}

int main(int argc, char **argv)
{
    uint64_t programs = argc > 1 ? strtoul(argv[1], NULL, 10) : PROGRAMS;
    struct sim_mail_counts mail = {0};

    for (uint64_t seed = 1; seed <= programs; seed++) {
        check_program(seed);
        if (seed % 3 == 0)
            check_waits(seed, &mail);
    }
    printf("%d runs, %d crashes, %d lost sandboxes, %d doubts, %d resends, %d approvals, %d killed "
           "steps, %d reused "
           "writes\n",
           totals.runs, totals.crashes, totals.losses, totals.doubts, totals.resends,
           totals.approvals, totals.killed, totals.reused);
    CHECK(totals.losses && totals.doubts && totals.resends && totals.approvals && totals.killed &&
          totals.reused);
    printf(
        "%d signals taken, %d put back, %d timeouts, %d sleeps, %d interrupts, %d messages read, "
        "%d unread, %d answers held, %d cancelled runs\n",
        mail.signals, mail.put_back, mail.timeouts, mail.sleeps, mail.interrupts, mail.messages,
        mail.unread, mail.held_answers, totals.cancelled);
    CHECK(mail.signals && mail.put_back && mail.timeouts && mail.sleeps && mail.interrupts &&
          mail.messages && mail.unread && mail.held_answers && mail.parkings);
    return 0;
}
