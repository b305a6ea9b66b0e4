#include "server/request/internal.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/agent/briefing.h"
#include "server/journal/copy.h"
#include "server/journal/files/images.h"
#include "server/journal/turns.h"
#include "server/policy/rules/rules.h"
#include "server/request/inputs.h"
#include "server/request/queueing.h"
#include "server/request/stored_agents.h"
#include "server/request/trial.h"
#include "server/sandbox/runtime.h"
#include "storage/tables/journal.h"

#include <limits.h>

/* Names the source by its last hash too, so that its record can be checked from this one. */
static void open_source(struct buf *data, const char *key, const struct record *source)
{
    json_open(data, key, '{');
    json_put_str(data, "of", source->id);
    json_put_str(data, "head", record_head(source));
}

static int require_ended(const struct record *source, struct error *err)
{
    if (record_ended(source))
        return 0;
    return error_set(err, ERR_CONFLICT, "run_not_finished",
                     "%s is still %s; wait for it to end, or cancel it", source->id,
                     run_status_names[source->status]);
}

/* That binds every descendant, whatever it asks for. */
static bool denies_writes(const struct record *source)
{
    return json_is(json_get(source->guard, "writes"), "deny");
}

/* Takes `record`, which may be NULL, and returns it unless it fails. The last two numbers are for
 * copy_messages() and copy_signals(). */
static struct record *with_mail(struct record *record, const struct origin *origin,
                                int messages_from, int signals_from, struct error *err)
{
    struct copier copier = {record, origin->at};

    if (!record)
        return NULL;
    copy_messages(&copier, origin->source, messages_from);
    /* A trial's waits are answered as its other calls are. */
    if (!record->trial.text)
        copy_signals(&copier, origin->source, signals_from);
    if (!copier.err.code)
        return record;
    *err = copier.err;
    record_free(record);
    return NULL;
}

struct record *origin_replay(const struct origin *origin, struct error *err)
{
    const struct record *source = origin->source;
    struct json metadata = json_get(origin->body, "metadata");

    if (fields_check(origin->body, "", FIELDS("metadata", "priority", "start_at"), err) < 0 ||
        origin_check_metadata(origin->body, err) < 0 || require_ended(source, err) < 0)
        return NULL;
    struct buf data = origin_open(origin, "replay");
    if (queueing_put(&data, origin->body, (struct json){0}, err) < 0)
        return NULL;
    open_source(&data, "replay", source);
    json_close(&data, '}');
    json_put_merged(&data, "metadata", json_get(source->created, "metadata"), metadata);
    runtimes_repin(origin->catalog->runtimes, &data, "runtime",
                   json_get(source->created, "runtime"));
    /* A replay can be forked. */
    json_put_optional(&data, "writes",
                      denies_writes(source) ? JSON_LITERAL("\"deny\"")
                                            : json_get(source->created, "writes"));
    /* It runs the earlier turns too, and so has their steps in its own journal. */
    json_put(&data, "variables", source->variables);
    json_put_optional(&data, "images", source->images);
    json_put_members(&data, source->created,
                     FIELDS("runtime", "writes", "format", "kind", "family", "author", "replay",
                            "fork", "follows", "earlier_turn", "parent", "metadata", "webhook",
                            "traceparent", "subject", "variables", "images", "priority",
                            "start_at"));
    return with_mail(origin_finish(origin, NULL, &data, NULL, err), origin, INT_MAX, INT_MAX, err);
}

int origin_fork_step(const struct record *source, struct json body, int *from_step,
                     struct error *err)
{
    const struct step *last = record_last_step(source);
    bool scripted = json_present(source->script);
    int64_t failed = json_int(json_get(json_get(source->finished, "error"), "step"), 0);
    int64_t latest = source->step_count + (!last || last->outcome.text);
    struct json code = {0};
    int writes = 0;

    if (fields_check(body, "",
                     FIELDS("from_step", "code", "message", "agent", "metadata", "writes", "trial",
                            QUEUEING_FIELDS),
                     err) < 0 ||
        field_get(body, "", "code", JSON_STRING, &code, err) < 0 ||
        origin_check_text(body, "message", err) < 0 || trial_check_request(source, body, err) < 0 ||
        field_choice(body, "", "writes", FIELDS("ask", "live", "deny"), &writes, err) < 0 ||
        origin_check_metadata(body, err) < 0 || require_ended(source, err) < 0)
        return -1;
    if (scripted && json_present(json_get(body, "message")))
        return error_field(err, "invalid_field", "", "message",
                           "a script has no model to say it to");
    /* Only new code can add a step to a script. */
    int64_t script_steps = (int64_t)json_count(source->script) + (code.text != NULL);
    if (scripted && !record_interactive(source) && latest > script_steps)
        latest = script_steps;
    if (latest > MAX_STEPS)
        latest = MAX_STEPS;
    int64_t step = failed > 0 ? failed : source->step_count;
    step = step > latest ? latest : step;
    /* The steps before a follow-up belong to another task, and are forked from its run. */
    int64_t earliest = source->earlier_steps < latest ? source->earlier_steps + 1 : latest;
    step = step < earliest || trial_is_asked(body) ? earliest : step;
    if (field_int(body, "", "from_step", earliest, latest, &step, err) < 0)
        return -1;
    *from_step = (int)step;
    return 0;
}

static void put_edited_script(struct buf *data, struct json script, int from_step, struct json code)
{
    int number = 0;

    if (!json_at(script, 0).text || !json_present(code)) {
        json_put(data, "script", script);
        return;
    }
    json_open(data, "script", '[');
    json_each (step, script)
        json_put(data, NULL, ++number == from_step ? code : step);
    if (from_step > number)
        json_put(data, NULL, code);
    json_close(data, ']');
}

/* Tools that the fork may not call, but that its copied steps need to find when they are rebuilt.
 */
static void put_earlier_tools(struct buf *data, const struct record *source, struct json granted)
{
    struct json lists[] = {granted, source->tools, json_get(source->created, "earlier_tools")};
    scoped_map struct map seen = {0};

    json_open(data, "earlier_tools", '[');
    for (size_t i = 0; i < countof(lists); i++) {
        json_each (tool, lists[i]) {
            scoped_free char *name = json_strdup(json_get(tool, "name"));
            if (name && map_count_up(&seen, name) == 1 && i > 0)
                json_put(data, NULL, tool);
        }
    }
    json_close(data, ']');
}

/* Likewise the secrets whose placeholders those steps may read. */
static void put_earlier_secrets(struct buf *data, const struct record *source)
{
    struct json lists[] = {json_get(source->agent, "secrets"),
                           json_get(source->created, "earlier_secrets")};
    scoped_map struct map seen = {0};

    json_open(data, "earlier_secrets", '[');
    for (size_t i = 0; i < countof(lists); i++) {
        json_each (item, lists[i]) {
            scoped_free char *name = json_strdup(item);
            if (name && map_count_up(&seen, name) == 1)
                json_put(data, NULL, item);
        }
    }
    json_close(data, ']');
}

/* What the source asked for is lowered to today's ceiling; what the request asks for is refused. */
static int resolve_agent(const struct origin *origin, struct agent_spec *spec, struct error *err)
{
    const struct record *source = origin->source;
    scoped_buf struct buf changes = {0};
    scoped_buf struct buf inherited = {0};
    scoped_buf struct buf merged = {0};

    if (stored_agents_expand(origin->db, origin->catalog->project, json_get(origin->body, "agent"),
                             &changes, err) < 0)
        return -1;
    if (!json_present(json_get(json_of(&changes), "runtime")))
        spec->inherited_runtime = json_get(source->created, "runtime");
    agent_spec_lower(&inherited, source->agent, &origin->catalog->ceiling);
    rules_merge_agents(&merged, json_of(&inherited), json_of(&changes));
    if (agent_spec_resolve(json_of(&merged), !json_present(source->script), origin->catalog, spec,
                           err) < 0)
        return -1;
    scoped_buf struct buf written = {0};
    json_open(&written, NULL, '{');
    json_put_members(&written, json_of(&changes), FIELDS("caller_tools"));
    json_put_optional(&written, "caller_tools", json_get(json_of(&merged), "caller_tools"));
    json_close(&written, '}');
    return agent_spec_check_bound_names(json_of(&written), origin->catalog, err);
}

struct inheritance {
    const struct agent_spec *spec;
    struct json request, files; /* As for origin_put_agent(). */
    int steps;                  /* How many of the source's the new run begins with. */
    bool is_next_turn;
};

/*
 * The turn that the new run refers to, or NULL. A follow-up refers to its source. A fork, and the
 * follow-up of a turn without a step, refer to what their source does.
 */
static int hold_earlier_turn(const struct origin *origin, const struct inheritance *inheritance,
                             struct record **turn, struct error *err)
{
    const struct record *source = origin->source;

    /* Its steps rest on writes that were never made. */
    if (source->trial.text)
        return error_set(err, ERR_CONFLICT, "is_a_trial",
                         "%s is a trial, and nothing goes on from one; use its original",
                         source->id);
    if (inheritance->is_next_turn && turn_can_be_followed(source)) {
        *turn = record_hold(source);
    } else if (source->earlier.count && inheritance->steps >= source->earlier.steps) {
        *turn = journal_load_outlined(origin->db, source->earlier.run, NULL, err);
        if (!*turn)
            return turn_damaged(source->id, err);
    }
    return 0;
}

/* Closes and takes `data`, with all that the run inherits. Copies the steps that it cannot refer
 * to. */
static struct record *go_on_from(const struct origin *origin, const struct inheritance *inheritance,
                                 struct buf *data, struct error *err)
{
    const struct record *source = origin->source;
    const struct agent_spec *spec = inheritance->spec;
    /* A trial changes nothing, so it need wait for no key, and nobody's work waits for it. */
    struct json inherited = trial_is_asked(origin->body) ? (struct json){0} : source->created;
    struct record *earlier = NULL;

    if (queueing_put(data, origin->body, inherited, err) < 0 ||
        hold_earlier_turn(origin, inheritance, &earlier, err) < 0) {
        buf_free(data);
        return NULL;
    }
    if (denies_writes(source) || trial_is_asked(origin->body))
        json_put_str(data, "writes", "deny");
    else if (!json_present(json_get(origin->body, "writes")))
        json_put_optional(data, "writes", json_get(source->created, "writes"));
    json_put_bool(data, "interactive", record_interactive(source));
    json_put_merged(data, "metadata", json_get(source->created, "metadata"),
                    json_get(origin->body, "metadata"));
    origin_put_agent(data, origin, spec, inheritance->request, inheritance->files);
    put_earlier_tools(data, source, json_of(&spec->tools));
    put_earlier_secrets(data, source);
    put_edited_script(data, source->script, inheritance->steps + 1, json_get(origin->body, "code"));
    json_put(data, "variables", earlier ? JSON_LITERAL("{}") : source->variables);
    if (earlier) {
        open_source(data, "earlier_turn", earlier);
        json_close(data, '}');
    } else {
        json_put_optional(data, "images", source->images);
    }
    struct copier copier = {origin_finish(origin, earlier, data, NULL, err), origin->at};
    if (!copier.to)
        return NULL;
    /* It is the next turn that tells the model how a turn's last step went. */
    if (copier.to->step_count)
        copy_observation(&copier, source->steps[copier.to->step_count - 1]);
    for (int i = copier.to->step_count; i < inheritance->steps; i++)
        copy_step(&copier, source, source->steps[i]);
    if (!copier.err.code)
        return copier.to;
    *err = copier.err;
    record_free(copier.to);
    return NULL;
}

/* A variable that both have is the later one's, whole. Leaves `out` empty if there are none. */
static void join_variables(struct buf *out, struct json earlier, struct json later)
{
    scoped_map struct map seen = {0};
    struct json both[] = {later, earlier};

    if (!json_count(earlier) && !json_count(later))
        return;
    json_open(out, NULL, '{');
    for (size_t i = 0; i < countof(both); i++) {
        json_each_member (key, value, both[i]) {
            scoped_free char *name = json_strdup(key);
            if (map_count_up(&seen, name) == 1)
                json_put(out, name, value);
        }
    }
    json_close(out, '}');
}

/* Says `text` before the record's next step, after whatever `earlier`, a run.message, said.
 * `follow_up` is the request of one, or absent. Takes `record`, which may be NULL, and returns it
 * unless it fails. */
static struct record *with_message(struct record *record, struct json earlier,
                                   const struct buf *text, struct json follow_up, struct error *err)
{
    struct json images = json_get(follow_up, "images");
    scoped_buf struct buf joined = {0}, variables = {0};

    json_decode(json_get(earlier, "text"), &joined);
    buf_puts(&joined, joined.len && text->len ? "\n\n" : "");
    buf_add(&joined, text->data, text->len);
    if (!record || !joined.len)
        return record;
    join_variables(&variables, json_get(earlier, "variables"), json_get(follow_up, "variables"));
    scoped_buf struct buf data =
        EVENT_OPEN(EVENT_RUN_MESSAGE, .text.buf = &joined,
                   .task = follow_up.text || json_true(json_get(earlier, "task")),
                   .images = json_present(images) ? images : json_get(earlier, "images"),
                   .variables = json_of(&variables));
    json_close(&data, '}');
    if (record_append(record, EVENT_RUN_MESSAGE, record->events[0].at, json_of(&data), err) == 0)
        return record;
    record_free(record);
    return NULL;
}

static struct json message_before(const struct record *source, int step)
{
    return step > source->step_count ? source->preface.message
                                     : source->steps[step - 1]->preface.message;
}

struct record *origin_make_fork(const struct origin *origin, bool is_retry, struct error *err)
{
    const struct record *source = origin->source;
    struct json body = origin->body;
    scoped_agent_spec struct agent_spec spec = {0};
    scoped_buf struct buf message = {0};
    int from_step = 0;

    if (origin_fork_step(source, body, &from_step, err) < 0 ||
        resolve_agent(origin, &spec, err) < 0 ||
        inputs_check_fit(source->inputs, json_of(&spec.agent), err) < 0)
        return NULL;
    if (!json_present(source->script) &&
        from_step - source->earlier_steps >
            json_int(json_get(json_of(&spec.agent), "max_steps"), 0)) {
        error_field(err, "invalid_field", "agent", "max_steps", "leaves no room for step %d",
                    from_step);
        return NULL;
    }
    struct buf data = origin_open(origin, "fork");
    open_source(&data, "fork", source);
    json_put_int(&data, "from_step", from_step);
    json_put(&data, "writes",
             denies_writes(source) || trial_is_asked(body) ? JSON_LITERAL("\"deny\"")
                                                           : json_get(body, "writes"));
    json_put(&data, "code", json_get(body, "code"));
    json_put_optional(&data, "message", json_get(body, "message"));
    if (is_retry)
        origin_put_retry(&data, record_step(source, from_step));
    json_close(&data, '}');
    if (trial_is_asked(body))
        trial_put(&data, source->id, from_step);
    json_put_int(&data, "earlier_steps", source->earlier_steps);
    json_put_optional(&data, "salt", json_get(source->created, "salt"));
    json_put_int(&data, "settled_steps", source->settled_steps);
    struct record *record = go_on_from(
        origin, &(struct inheritance){&spec, source->created, source->created, from_step - 1},
        &data, err);
    /* A new message replaces an earlier fork's at this step, but never a follow-up's task. */
    json_decode(json_get(body, "message"), &message);
    struct json earlier = message_before(source, from_step);
    bool keeps = !message.len || json_true(json_get(earlier, "task"));
    record = with_mail(record, origin, from_step + keeps, from_step, err);
    return with_message(record, keeps ? earlier : (struct json){0}, &message, (struct json){0},
                        err);
}

struct record *origin_fork(const struct origin *origin, struct error *err)
{
    return origin_make_fork(origin, false, err);
}

struct record *origin_follow_up(const struct origin *origin, struct error *err)
{
    const struct record *source = origin->source;
    int steps = record_finished_steps(source);
    struct json body = origin->body, inputs = {0};
    scoped_agent_spec struct agent_spec spec = {0};
    scoped_buf struct buf task = {0}, files = {0}, added = {0};

    if (fields_check(
            body, "",
            FIELDS("task", "images", "inputs", "variables", "agent", "metadata", QUEUEING_FIELDS),
            err) < 0 ||
        field_require(body, "", "task", err) < 0 || origin_check_text(body, "task", err) < 0 ||
        images_check(json_get(body, "images"), err) < 0 || origin_check_metadata(body, err) < 0 ||
        require_ended(source, err) < 0 || resolve_agent(origin, &spec, err) < 0)
        return NULL;
    if (json_present(source->script) || steps >= MAX_STEPS) {
        error_set(err, ERR_CONFLICT, "cannot_follow_up",
                  "%s has no conversation to continue, or one of %d steps", source->id, MAX_STEPS);
        return NULL;
    }
    if (origin_check_variables(body, &spec, err) < 0 ||
        field_get(body, "", "inputs", JSON_ARRAY, &inputs, err) < 0 ||
        inputs_extend(origin->db, origin->catalog, inputs, source->created, steps + 1, &files,
                      &added, err) < 0 ||
        inputs_check_fit(json_get(json_of(&files), "inputs"), json_of(&spec.agent), err) < 0)
        return NULL;
    struct buf data = origin_open(origin, "follow_up");
    open_source(&data, "follows", source);
    json_close(&data, '}');
    json_put_int(&data, "earlier_steps", steps);
    json_put_str(&data, "salt", origin->id);
    bool succeeded = source->status == RUN_SUCCEEDED;
    json_put_int(&data, "settled_steps", succeeded ? steps : source->settled_steps);
    json_put_bool(&data, "in_fork", source->in_fork && !succeeded);
    struct record *record = go_on_from(
        origin, &(struct inheritance){&spec, body, json_of(&files), steps, true}, &data, err);
    briefing_task(&task, json_of(&spec.agent), json_get(body, "task"), json_get(body, "variables"));
    prompt_inputs(&task, json_get(json_of(&added), "inputs"));
    return with_message(record, message_before(source, steps + 1), &task, body, err);
}
