#include "api/chat/chat.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/mem.h"
#include "server/journal/files/images.h"

#include <stdio.h>
#include <string.h>

#define MAX_TASK MIB

struct conversation {
    struct buf system, earlier, latest;
    /* A ring of the newest, so that a long chat does not outgrow a run's limit. */
    struct json images[MAX_IMAGES];
    size_t image_count;
};

static void conversation_free(struct conversation *talk)
{
    buf_free(&talk->system);
    buf_free(&talk->earlier);
    buf_free(&talk->latest);
}

static int refuse(const char *key, const char *why, struct error *err)
{
    return error_field(err, "unsupported_parameter", "", key, "%s", why);
}

/* Tools that are only offered can be passed over, as a model may. */
static bool demands_call(struct json choice)
{
    struct json mode = json_get(json_get(choice, "allowed_tools"), "mode");

    return json_present(choice) &&
           choice_index(mode.text ? mode : choice, FIELDS("none", "auto")) < 0;
}

/* Whatever else a client sends only tunes a model, and is passed over. */
static int refuse_what_would_mislead(struct json chat, struct error *err)
{
    static const char own_tools[] = "an agent calls the tools that it was stored with, not yours";
    struct json format = json_get(chat, "response_format"), n = json_get(chat, "n");
    struct json modalities = json_get(chat, "modalities");

    if (demands_call(json_get(chat, "tool_choice")))
        return refuse("tool_choice", own_tools, err);
    if (demands_call(json_get(chat, "function_call")))
        return refuse("function_call", own_tools, err);
    if (json_present(n) && json_double(n, 0) != 1)
        return refuse("n", "a run gives one answer", err);
    if (json_true(json_get(chat, "logprobs")))
        return refuse("logprobs", "an answer comes from code, and has none", err);
    if (json_present(format) && !json_is(json_get(format, "type"), "text"))
        return refuse("response_format", "store the agent with an answer_schema instead", err);
    json_each (modality, modalities)
        if (!json_is(modality, "text"))
            return refuse("modalities", "an answer is text", err);
    return 0;
}

static int add_image(struct conversation *talk, struct json part, const char *path,
                     struct buf *text, struct error *err)
{
    struct json image = json_get(part, "image_url");
    struct json url = json_type(image) == JSON_OBJECT ? json_get(image, "url") : image;

    if (!image_is_valid(url))
        return error_field(err, "invalid_field", path, "content",
                           "an image must be a PNG, JPEG, GIF or WebP, written as "
                           "data:image/png;base64,...; no address is fetched");
    talk->images[talk->image_count++ % MAX_IMAGES] = url;
    buf_printf(text, "[image %zu]", talk->image_count);
    return 0;
}

static int read_content(struct conversation *talk, struct json content, const char *path,
                        struct buf *text, struct error *err)
{
    if (!json_present(content) || json_type(content) == JSON_STRING) {
        json_decode(content, text);
        return 0;
    }
    if (json_type(content) != JSON_ARRAY)
        return error_field(err, "invalid_field", path, "content", "expected a string or parts");
    json_each (part, content) {
        struct json type = json_get(part, "type");
        struct json words = json_get(part, json_is(type, "refusal") ? "refusal" : "text");
        buf_puts(text, text->len ? "\n" : "");
        if (json_is(type, "image_url")) {
            if (add_image(talk, part, path, text, err) < 0)
                return -1;
        } else if (json_type(words) == JSON_STRING) {
            json_decode(words, text);
        } else {
            return error_field(err, "invalid_field", path, "content",
                               "expected parts of the types text and image_url");
        }
    }
    return 0;
}

/* As JSON, so that no message can pass for the start of another. */
static void add_earlier(struct conversation *talk, const char *role, const struct buf *text)
{
    scoped_buf struct buf line = {0};

    json_open(&line, NULL, '{');
    json_put_str(&line, "role", role);
    json_put_buf(&line, "content", text);
    json_close(&line, '}');
    buf_printf(&talk->earlier, "%s\n", line.data);
}

static int read_messages(struct json messages, struct conversation *talk, struct error *err)
{
    enum {
        SYSTEM,
        DEVELOPER,
        USER
    };
    static const char *const roles[] = {"system", "developer", "user", "assistant",
                                        "tool",   "function",  NULL};
    int latest_role = -1;
    size_t index = 0;

    json_each (message, messages) {
        scoped_buf struct buf text = {0};
        char path[40];
        int role = 0;
        snprintf(path, sizeof(path), "messages[%zu]", index++);
        if (field_require(message, path, "role", err) < 0 ||
            field_choice(message, path, "role", roles, &role, err) < 0 ||
            read_content(talk, json_get(message, "content"), path, &text, err) < 0)
            return -1;
        if (role == SYSTEM || role == DEVELOPER) {
            buf_add(&talk->system, buf_str(&text), text.len);
            buf_puts(&talk->system, text.len ? "\n\n" : "");
            continue;
        }
        if (talk->latest.len)
            add_earlier(talk, roles[latest_role], &talk->latest);
        buf_truncate(&talk->latest, 0);
        buf_add(&talk->latest, buf_str(&text), text.len);
        latest_role = role;
    }
    if (latest_role != USER || strspn(buf_str(&talk->latest), " \t\r\n") == talk->latest.len)
        return error_field(err, "invalid_field", "", "messages",
                           "must end with a message from the user that is not empty");
    return 0;
}

static void add_section(struct buf *task, const char *heading, const struct buf *text)
{
    if (!text->len)
        return;
    buf_puts(task, heading);
    buf_add(task, text->data, text->len);
}

static int put_task(struct buf *run, const struct conversation *talk, struct error *err)
{
    size_t first = talk->image_count > MAX_IMAGES ? talk->image_count - MAX_IMAGES : 0;
    scoped_buf struct buf task = {0};

    add_section(&task, "Instructions for this conversation:\n", &talk->system);
    add_section(&task, "The conversation so far, which has been dealt with:\n", &talk->earlier);
    add_section(&task, task.len ? "\nThe user's new message, to be answered now:\n" : "",
                &talk->latest);
    if (first)
        buf_printf(&task, "\n\nThe images that are shown start with image %zu.", first + 1);
    if (task.len > MAX_TASK)
        return error_field(err, "context_length_exceeded", "", "messages",
                           "are past the maximum context length, which is 1 MiB of text");
    json_put_buf(run, "task", &task);
    if (!talk->image_count)
        return 0;
    json_open(run, "images", '[');
    for (size_t i = first; i < talk->image_count; i++)
        json_put(run, NULL, talk->images[i % MAX_IMAGES]);
    json_close(run, ']');
    return 0;
}

int chat_translate(struct json chat, struct chat_options *options, struct buf *run,
                   struct error *err)
{
    __attribute__((cleanup(conversation_free))) struct conversation talk = {0};
    struct json model = {0}, messages = {0}, streaming = {0};

    if (field_require(chat, "", "model", err) < 0 ||
        field_get(chat, "", "model", JSON_STRING, &model, err) < 0 ||
        field_require(chat, "", "messages", err) < 0 ||
        field_get(chat, "", "messages", JSON_ARRAY, &messages, err) < 0 ||
        field_bool(chat, "", "stream", &options->stream, err) < 0 ||
        field_get(chat, "", "stream_options", JSON_OBJECT, &streaming, err) < 0 ||
        field_bool(streaming, "stream_options", "include_usage", &options->include_usage, err) <
            0 ||
        refuse_what_would_mislead(chat, err) < 0 || read_messages(messages, &talk, err) < 0)
        return -1;
    json_open(run, NULL, '{');
    json_put(run, "agent", model);
    json_put_optional(run, "metadata", json_get(chat, "metadata"));
    if (put_task(run, &talk, err) < 0)
        return -1;
    json_close(run, '}');
    return 0;
}
