#include "server/model/openai/openai_calls.h"

#include "base/json/fields.h"
#include "base/json/write.h"

#include <string.h>

struct fragment {
    int64_t index; /* -1 if there is none. */
    const char *id, *name;
    struct json arguments;
};

/* The latest call with the fragment's index, else with its id, else of all. */
static struct part *find_call(struct answer *answer, const struct fragment *fragment)
{
    struct part *latest = NULL;

    for (size_t i = answer->part_count; i-- > 0;) {
        struct part *call = &answer->parts[i];
        if (call->kind != PART_CALL)
            continue;
        if (fragment->index >= 0 ? call->index == fragment->index
                                 : !*fragment->id || strcmp(buf_str(&call->id), fragment->id) == 0)
            return call;
        latest = latest ? latest : call;
    }
    return fragment->index >= 0 ? NULL : latest;
}

static bool has_whole_arguments(const struct part *call)
{
    const struct buf *text = &call->text.text;
    struct json parsed;

    return text->len && strchr("}\n", text->data[text->len - 1]) &&
           answer_parse(text->data, text->len, &parsed);
}

/* Some servers give every call the same index or id; others repeat the name in every fragment. */
static bool starts_another(const struct part *call, const struct fragment *fragment)
{
    struct json arguments = fragment->arguments;
    bool bare = call->text.text.len == 0, indexed = fragment->index >= 0;

    if (!*fragment->name || !call->name.len)
        return false;
    if (*fragment->id && call->id.len && strcmp(call->id.data, fragment->id) != 0)
        return true;
    if (strcmp(call->name.data, fragment->name) != 0)
        return !(indexed && bare && !*fragment->id); /* Or the name comes in pieces. */
    if (json_type(arguments) == JSON_OBJECT)
        return !bare;
    if (json_has_text(arguments))
        return arguments.text[1] == '{' && has_whole_arguments(call);
    return !indexed && (bare ? !*fragment->id : has_whole_arguments(call));
}

static void add_arguments(struct part *call, struct json arguments)
{
    struct buf *text = &call->text.text;

    if (!json_present(arguments) || json_same(arguments, JSON_LITERAL("\"\"")))
        return;
    /* An empty object may stand in for the arguments until they come. */
    if (strcmp(buf_str(text), "{}") == 0 && (arguments.text[0] == '{' || arguments.text[1] == '{'))
        buf_truncate(text, 0);
    if (json_type(arguments) == JSON_STRING)
        joined_add(&call->text, arguments);
    else
        buf_add(text, arguments.text, arguments.len);
}

static void read_fragment(struct json item, bool whole, struct answer *answer)
{
    struct json function = json_get(item, "function"), extra = json_get(item, "extra_content");
    char id[PART_LABEL_SIZE], name[PART_LABEL_SIZE];
    struct fragment fragment = {
        .index = json_int(json_get(item, "index"), -1),
        .id = json_copy(json_get(item, "id"), id, sizeof(id)),
        .name = json_copy(json_get(function, "name"), name, sizeof(name)),
        .arguments = json_get(function, "arguments"),
    };
    struct part *call = whole ? NULL : find_call(answer, &fragment);

    if (!call || starts_another(call, &fragment))
        call = answer_add_part(answer, PART_CALL, fragment.index);
    if (!call)
        return;
    if (!call->id.len)
        buf_puts(&call->id, id);
    if (strcmp(buf_str(&call->name), name) != 0 && call->name.len < PART_LABEL_SIZE)
        buf_puts(&call->name, name);
    add_arguments(call, fragment.arguments);
    if (json_type(extra) == JSON_OBJECT) {
        buf_truncate(&call->extra, 0);
        json_minify(&call->extra, extra);
    }
    answer->part_bytes += fragment.arguments.len + extra.len;
}

/* The member whose text comes in pieces, or "" if the item is whole. */
static const char *streamed_member(struct json item)
{
    struct json type = json_get(item, "type");

    if (json_is(type, "reasoning.summary"))
        return "summary";
    if (json_is(type, "reasoning.text"))
        return "text";
    return json_is(type, "thinking") ? "thinking" : "";
}

/* OpenRouter and LiteLLM stream a signed block of reasoning as many items, and want it back as
 * one. */
static void read_detail(struct json item, struct answer *answer)
{
    struct part *part = answer->part_count ? &answer->parts[answer->part_count - 1] : NULL;
    const char *key = streamed_member(item);
    int64_t index = json_int(json_get(item, "index"), -1);
    struct buf members = {0};

    if (!part || part->kind != PART_THINKING || !*key || part->index != index ||
        strcmp(buf_str(&part->name), key) != 0) {
        if (!(part = answer_add_part(answer, PART_THINKING, index)))
            return;
        buf_puts(&part->name, key);
    }
    joined_add(&part->text, json_get(item, key));
    answer->part_bytes += json_get(item, key).len;
    if (part->extra.len && !json_has_text(json_get(item, "signature")))
        return;
    json_put_except(&members, NULL, item, FIELDS(key));
    answer->part_bytes += members.len;
    buf_free(&part->extra);
    part->extra = members;
}

/* A gateway may send the same blocks under both names. The first name seen counts. */
static void read_details(struct json message, const char *key, struct answer *answer)
{
    if (answer->details_key && strcmp(answer->details_key, key) != 0)
        return;
    json_each (item, json_get(message, key))
        if (json_type(item) == JSON_OBJECT) {
            answer->details_key = key;
            read_detail(item, answer);
        }
}

void openai_read_calls(struct json message, bool whole, struct answer *answer)
{
    answer->echoes_reasoning |= json_has_text(json_get(message, "reasoning_content"));
    read_details(message, "reasoning_details", answer);
    read_details(message, "thinking_blocks", answer);
    json_each (item, json_get(message, "tool_calls"))
        if (json_type(item) == JSON_OBJECT)
            read_fragment(item, whole, answer);
}

static void put_details(const struct answer *answer, struct buf *echo)
{
    json_open(echo, answer->details_key, '[');
    for (const struct part *part = answer->parts; part < answer->parts + answer->part_count;
         part++) {
        if (part->kind != PART_THINKING)
            continue;
        json_open(echo, NULL, '{');
        json_put_members(echo, json_of(&part->extra), NULL);
        if (part->name.len)
            json_put_buf(echo, part->name.data, &part->text.text);
        json_close(echo, '}');
    }
    json_close(echo, ']');
}

bool openai_write_echo(const struct answer *answer, struct buf *echo)
{
    bool calls = false, signatures = false, details = false;

    for (size_t i = 0; i < answer->part_count; i++) {
        bool call = answer->parts[i].kind == PART_CALL;
        calls |= call;
        signatures |= call && answer->parts[i].extra.len;
        details |= !call;
    }
    if (!calls || !(signatures || details || answer->echoes_reasoning))
        return false;
    if (details)
        put_details(answer, echo);
    else if (answer->echoes_reasoning)
        json_put_buf(echo, "reasoning_content", &answer->reasoning.text);
    json_open(echo, "extra_content", '[');
    for (size_t i = 0; i < answer->part_count; i++)
        if (answer->parts[i].kind == PART_CALL)
            json_put(echo, NULL, json_of(&answer->parts[i].extra));
    json_close(echo, ']');
    return true;
}
