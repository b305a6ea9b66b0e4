#include "server/machine/context.h"

#include "base/json/write.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/agent/briefing.h"
#include "server/agent/calls/calling.h"

#define BYTES_PER_TOKEN 3
#define TOKENS_PER_IMAGE 1500
#define SHORTENED_BYTES 400
#define STEPS_KEPT_WHOLE 2

#define REPLY_SCHEMA                                                                             \
    "{\"type\":\"object\",\"properties\":{\"thought\":{\"type\":\"string\"},\"code\":{\"type\":" \
    "\"string\"}},"                                                                              \
    "\"required\":[\"thought\",\"code\"],\"additionalProperties\":false}"

static void say(struct context *context, struct json text)
{
    if (json_type(text) != JSON_STRING || text.len == 2)
        return;
    buf_puts(&context->text, context->text.len ? "\\n\\n" : "\"");
    buf_add(&context->text, text.text + 1, text.len - 2);
}

static void say_plain(struct context *context, const char *text)
{
    scoped_buf struct buf quoted = {0};

    json_put_str(&quoted, NULL, text);
    say(context, json_of(&quoted));
}

static void show(struct context *context, struct json images)
{
    json_each (image, images) {
        json_put(&context->images, NULL, image);
        context->image_count++;
        context->image_bytes += (int64_t)image.len;
    }
}

static void open_message(struct buf *out, const char *role, struct json content)
{
    json_open(out, NULL, '{');
    json_put_str(out, "role", role);
    json_put(out, "content", json_type(content) == JSON_STRING ? content : JSON_LITERAL("\"\""));
}

static void end_turn(struct context *context)
{
    if (!context->text.len && !context->images.len)
        return;
    buf_puts(&context->text, context->text.len ? "\"" : "\"\"");
    open_message(&context->request, "user", json_of(&context->text));
    if (context->images.len) {
        json_open(&context->request, "images", '[');
        buf_add(&context->request, context->images.data, context->images.len);
        json_close(&context->request, ']');
    }
    json_close(&context->request, '}');
    buf_free(&context->text);
    buf_free(&context->images);
}

/* `text`, or its head and tail in `room`. */
static struct json fitted(struct json text, bool shorten, struct buf *room)
{
    scoped_buf struct buf whole = {0};
    scoped_buf struct buf part = {0};

    if (!shorten || text.len <= SHORTENED_BYTES)
        return text;
    json_decode(text, &whole);
    text_shorten(&part, buf_str(&whole), whole.len, SHORTENED_BYTES);
    json_put_buf(room, NULL, &part);
    return json_of(room);
}

static void put_native_step(struct buf *out, const struct step *step, struct json calls,
                            bool shorten)
{
    struct json result = {0};
    bool more = true;

    open_message(out, "assistant", json_get(step->proposal, "text"));
    json_put(out, "tool_calls", calls);
    json_put_optional(out, "echo", step_echo(step));
    json_close(out, '}');
    json_each (call, calls) {
        scoped_buf struct buf room = {0};
        more = more && json_next(step->results, NULL, &result);
        open_message(out, "tool", fitted(more ? result : step->observation, shorten, &room));
        json_put(out, "tool_call_id", json_get(call, "id"));
        json_close(out, '}');
    }
}

static void put_step(struct context *context, const struct step *step)
{
    struct json calls = json_get(step->proposal, "tool_calls");
    bool shorten = step->number <= context->shortened;
    scoped_buf struct buf room = {0};

    end_turn(context);
    if (context->has_native_tools && json_at(calls, 0).text) {
        put_native_step(&context->request, step, calls, shorten);
    } else {
        open_message(&context->request, "assistant", json_get(step->proposal, "said"));
        if (!shorten)
            json_put_optional(&context->request, "echo", step_echo(step));
        json_close(&context->request, '}');
        say(context, fitted(step->observation, shorten, &room));
    }
    if (!shorten && context->has_vision)
        show(context, json_get(step->outcome, "images"));
}

static void put_preface(struct context *context, const struct preface *preface, bool with_plan)
{
    say(context, json_get(preface->message, "text"));
    show(context, json_get(preface->message, "images"));
    if (with_plan)
        say(context, json_get(preface->plan, "told"));
}

void context_free(struct context *context)
{
    buf_free(&context->request);
    buf_free(&context->text);
    buf_free(&context->images);
    *context = (struct context){0};
}

static void begin(struct context *context, const struct record *record)
{
    context_free(context);
    context->shortened = record->shortened;
    context->dropped = record->dropped;
    context->has_native_tools = json_true(json_get(record->prompt, "native_tools"));
    context->has_vision = json_true(json_get(record->agent, "vision"));
    json_open(&context->request, NULL, '{');
    json_put_str(&context->request, "run", record->id);
    json_open(&context->request, "messages", '[');
    open_message(&context->request, "system", json_get(record->prompt, "system"));
    json_close(&context->request, '}');
    say(context, json_get(record->prompt, "task"));
    show(context, record->images);
}

static void extend(struct context *context, const struct record *record, int steps)
{
    for (; context->steps < steps; context->steps++) {
        const struct step *step = record->steps[context->steps];
        put_preface(context, &step->preface, step->number > context->dropped);
        if (step->number > context->dropped) {
            put_step(context, step);
        } else if (step->number == context->dropped) {
            scoped_buf struct buf note = {0};
            briefing_dropped(&note, step->number);
            say_plain(context, note.data);
        }
    }
}

int64_t context_write(struct context *context, struct buf *out, const struct record *record,
                      const char *question)
{
    if (!context->request.len || context->shortened != record->shortened ||
        context->dropped != record->dropped)
        begin(context, record);
    /* The last step may still change, so it goes only into a copy. */
    extend(context, record, record->step_count - 1);
    struct context whole = *context;
    whole.request = whole.text = whole.images = (struct buf){0};
    buf_add(&whole.request, context->request.data, context->request.len);
    buf_add(&whole.text, context->text.data, context->text.len);
    buf_add(&whole.images, context->images.data, context->images.len);
    extend(&whole, record, record->step_count);
    put_preface(&whole, &record->preface, true);
    if (question)
        say_plain(&whole, question);
    end_turn(&whole);
    buf_free(&whole.text);
    buf_free(&whole.images);
    *out = whole.request;
    json_close(out, ']');
    /* Even for a question: some providers refuse calls in the history without their tools. */
    if (context->has_native_tools)
        calling_put_tools(out, "tools", record->tools, json_get(record->agent, "answer_schema"));
    if (!question && json_true(json_get(record->agent, "structured_replies")))
        json_put(out, "reply_schema", JSON_LITERAL(REPLY_SCHEMA));
    json_close(out, '}');
    return ((int64_t)out->len - whole.image_bytes) / BYTES_PER_TOKEN +
           whole.image_count * TOKENS_PER_IMAGE;
}

bool context_shrink(const struct record *record, int *shortened, int *dropped)
{
    int steps = record->step_count;

    *shortened = record->shortened;
    *dropped = record->dropped;
    if (*shortened < steps - STEPS_KEPT_WHOLE)
        *shortened = steps - STEPS_KEPT_WHOLE;
    else if (*dropped < steps - 1)
        *dropped += (steps - *dropped) / 2;
    else if (*shortened < steps)
        *shortened = steps;
    else
        return false;
    return true;
}
