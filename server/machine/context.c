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

/* All that is said between two replies is one message, since some models insist that roles
 * alternate. Its text is gathered as it is escaped in the journal, which saves decoding it. */
struct writer {
    struct buf *out;
    struct buf text, images;
    int64_t image_count, image_bytes;
};

static void say(struct writer *writer, struct json text)
{
    if (json_type(text) != JSON_STRING || text.len == 2)
        return;
    buf_puts(&writer->text, writer->text.len ? "\\n\\n" : "\"");
    buf_add(&writer->text, text.text + 1, text.len - 2);
}

static void say_plain(struct writer *writer, const char *text)
{
    scoped_buf struct buf quoted = {0};

    json_put_str(&quoted, NULL, text);
    say(writer, json_of(&quoted));
}

static void show(struct writer *writer, struct json images)
{
    json_each (image, images) {
        json_put(&writer->images, NULL, image);
        writer->image_count++;
        writer->image_bytes += (int64_t)image.len;
    }
}

static void open_message(struct buf *out, const char *role, struct json content)
{
    json_open(out, NULL, '{');
    json_put_str(out, "role", role);
    json_put(out, "content", json_type(content) == JSON_STRING ? content : JSON_LITERAL("\"\""));
}

static void end_turn(struct writer *writer)
{
    if (!writer->text.len && !writer->images.len)
        return;
    buf_puts(&writer->text, writer->text.len ? "\"" : "\"\"");
    open_message(writer->out, "user", json_of(&writer->text));
    if (writer->images.len) {
        json_open(writer->out, "images", '[');
        buf_add(writer->out, writer->images.data, writer->images.len);
        json_close(writer->out, ']');
    }
    json_close(writer->out, '}');
    buf_free(&writer->text);
    buf_free(&writer->images);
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

static void put_step(struct writer *writer, const struct record *record, const struct step *step)
{
    struct json calls = json_get(step->proposal, "tool_calls");
    bool shorten = step->number <= record->shortened;
    scoped_buf struct buf room = {0};

    end_turn(writer);
    if (json_true(json_get(record->prompt, "native_tools")) && json_at(calls, 0).text) {
        put_native_step(writer->out, step, calls, shorten);
    } else {
        open_message(writer->out, "assistant", json_get(step->proposal, "said"));
        if (!shorten)
            json_put_optional(writer->out, "echo", step_echo(step));
        json_close(writer->out, '}');
        say(writer, fitted(step->observation, shorten, &room));
    }
    if (!shorten && json_true(json_get(record->agent, "vision")))
        show(writer, json_get(step->outcome, "images"));
}

static void put_preface(struct writer *writer, const struct preface *preface, bool with_plan)
{
    say(writer, json_get(preface->message, "text"));
    show(writer, json_get(preface->message, "images"));
    if (with_plan)
        say(writer, json_get(preface->plan, "told"));
}

int64_t context_write(struct buf *out, const struct record *record, const char *question)
{
    struct writer writer = {out};

    json_open(out, NULL, '{');
    json_put_str(out, "run", record->id);
    json_open(out, "messages", '[');
    open_message(out, "system", json_get(record->prompt, "system"));
    json_close(out, '}');
    say(&writer, json_get(record->prompt, "task"));
    show(&writer, record->images);
    for (int i = 0; i < record->step_count; i++) {
        const struct step *step = record->steps[i];
        put_preface(&writer, &step->preface, step->number > record->dropped);
        if (step->number > record->dropped) {
            put_step(&writer, record, step);
        } else if (step->number == record->dropped) {
            scoped_buf struct buf note = {0};
            briefing_dropped(&note, step->number);
            say_plain(&writer, note.data);
        }
    }
    put_preface(&writer, &record->preface, true);
    if (question)
        say_plain(&writer, question);
    end_turn(&writer);
    json_close(out, ']');
    /* Even for a question: some providers refuse calls in the history without their tools. */
    if (json_true(json_get(record->prompt, "native_tools")))
        calling_put_tools(out, "tools", record->tools, json_get(record->agent, "answer_schema"));
    if (!question && json_true(json_get(record->agent, "structured_replies")))
        json_put(out, "reply_schema", JSON_LITERAL(REPLY_SCHEMA));
    json_close(out, '}');
    return ((int64_t)out->len - writer.image_bytes) / BYTES_PER_TOKEN +
           writer.image_count * TOKENS_PER_IMAGE;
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
