/* A retry: the fork that does a run's first wrong step again. The guard decides about its writes.
 */
#include "server/request/internal.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/cause.h"

static int check_source(const struct record *source, struct error *err)
{
    char parent[ID_SIZE];

    if (json_present(source->parent)) {
        record_line(source, parent);
        return error_set(err, ERR_CONFLICT, "cannot_retry",
                         "%s is a sub-agent's run, and nobody would get its answer; retry %s",
                         source->id, parent);
    }
    const char *why = json_present(source->replay) ? "is a replay"
                      : record_interactive(source) ? "got its steps from its caller"
                      : json_is(json_get(source->guard, "writes"), "deny") ? "may not write"
                                                                           : NULL;
    return why ? error_set(err, ERR_CONFLICT, "cannot_retry", "%s %s; fork it instead", source->id,
                           why)
               : 0;
}

/* A run that was cancelled has no cause, and goes on where a fork would. */
static int find_step(const struct record *source, int *from_step, struct error *err)
{
    struct cause cause;

    if (origin_fork_step(source, (struct json){0}, from_step, err) < 0)
        return -1;
    if (cause_find(source, &cause)) {
        if (record_step(source, cause.step))
            *from_step = cause.step;
    } else if (source->status == RUN_SUCCEEDED) {
        return error_set(err, ERR_CONFLICT, "nothing_to_retry", "nothing went wrong in %s%s",
                         source->id,
                         source->earlier_steps ? "; an earlier turn is retried by its own id" : "");
    }
    return 0;
}

/* The model is shown the turn as its own, unless that is not the code which ran. */
void origin_put_retry(struct buf *data, const struct step *step)
{
    json_put_bool(data, "retry", true);
    if (!step || !step->start.text || step->repair_count ||
        !json_is(json_get(step->proposal, "by"), "model"))
        return;
    json_open(data, "turn", '{');
    for (const char *const *key = FIELDS("said", "text", "tool_calls"); *key; key++)
        json_put_optional(data, *key, json_get(step->proposal, *key));
    json_put_optional(data, "echo", step_echo(step));
    json_close(data, '}');
}

struct record *origin_retry(const struct origin *origin, struct error *err)
{
    const struct record *source = origin->source;
    struct origin fork = *origin;
    scoped_buf struct buf body = {0};
    int from_step = 0;

    if (fields_check(origin->body, "", FIELDS("agent", "metadata", "priority", "start_at"), err) <
            0 ||
        check_source(source, err) < 0 || find_step(source, &from_step, err) < 0)
        return NULL;
    const struct step *step = record_step(source, from_step);
    json_open(&body, NULL, '{');
    json_put_members(&body, origin->body, NULL);
    json_put_int(&body, "from_step", from_step);
    /* Only code that was run: any other may have been rejected, or never reviewed. */
    json_put_optional(&body, "code", step ? json_get(step->start, "code") : (struct json){0});
    if (json_is(json_get(source->guard, "writes"), "ask"))
        json_put_str(&body, "writes", "ask");
    json_close(&body, '}');
    fork.body = json_of(&body);
    return origin_make_fork(&fork, true, err);
}
