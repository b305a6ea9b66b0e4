#include "server/agent/calls/text_calls.h"

#include "base/json/fields.h"
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/agent/calls/call_markup.h"
#include "server/agent/calls/calling.h"
#include "server/agent/calls/literal.h"
#include "server/agent/markup.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>

#define MAX_SEPARATORS 12
#define MAX_STRAY_WORDS 3
#define YAML_REACH 256
#define MAX_UNREADABLE (2 * KIB)

static const char *const name_keys[] = {"name",     "tool",   "tool_name",      "function_name",
                                        "function", "action", "recipient_name", NULL};
static const char *const argument_keys[] = {"arguments",    "parameters", "args",
                                            "params",       "input",      "tool_input",
                                            "action_input", "tool_args",  NULL};

/* Walks the text once. Each read_ function takes the place of what may start a call, and gives the
 * place to go on from, or NULL if nothing starts there. */
struct finder {
    const struct call_search *search;
    struct buf *out;
    struct map schemas; /* A `struct json` for each tool's name. */
    int count;
    bool stopped;

    const char *first;  /* Where the first call starts, with its markup. */
    const char *marker; /* Says that a call follows, which has yet to be read; or NULL. */
    int stray_words;    /* Since that. */
    const char *broken; /* The last object that could not be read, or NULL; */
    const char *fault;  /* and how far it could. */
    /* Since the last call: */
    bool saw_result, saw_words;
};

static bool is_word_byte(char byte)
{
    return isalnum((unsigned char)byte) || byte == '_';
}

/* The end of whichever of `texts` stands at `at`, in any case; or NULL. */
static const char *after_any(const char *at, const char *const *texts)
{
    for (; *texts; texts++)
        if (strncasecmp(at, *texts, strlen(*texts)) == 0)
            return at + strlen(*texts);
    return NULL;
}

static struct json schema_of(const struct finder *finder, const char *name)
{
    const struct json *schema = map_get(&finder->schemas, name);
    return schema ? *schema : (struct json){0};
}

static bool is_tool(const struct finder *finder, const char *name)
{
    return map_get(&finder->schemas, name);
}

/* Whether each member of `object` but `except` is one that the tool takes. */
static bool fits(const struct finder *finder, const char *name, struct json object,
                 const char *except)
{
    struct json properties = json_get(schema_of(finder, name), "properties");

    json_each_member (key, value, object) {
        scoped_free char *member = json_strdup(key);
        if (properties.text && strcmp(member, except) != 0 && !json_get(properties, member).text)
            return false;
    }
    return true;
}

static const char *stop(struct finder *finder, const char *at)
{
    finder->stopped = true;
    finder->marker = NULL;
    return at;
}

static const char *add_call(struct finder *finder, const char *start, const char *end,
                            const char *name, struct json arguments)
{
    scoped_free char *id = xprintf("call_%d_%d", finder->search->step, finder->count + 1);
    /* Words that lead from a call to the answer tell of a result that the model has not seen. */
    bool presumes = finder->saw_words && strcmp(name, FINAL_ANSWER) == 0;

    if (finder->count && (finder->saw_result || presumes))
        return stop(finder, end);
    if (!finder->count++)
        finder->first = finder->marker ?: start;
    json_open(finder->out, NULL, '{');
    json_put_str(finder->out, "id", id);
    json_put_str(finder->out, "name", name);
    if (json_type(arguments) == JSON_STRING)
        json_put(finder->out, "arguments", arguments);
    else
        json_put_text(finder->out, "arguments", arguments.text ?: "", arguments.len);
    json_close(finder->out, '}');
    finder->marker = NULL;
    finder->stray_words = 0;
    finder->saw_result = finder->saw_words = false;
    return end;
}

/* Where a damaged call ends is not known, so nothing after it is made. */
static const char *add_unreadable(struct finder *finder, const char *start)
{
    scoped_buf struct buf text = {0}, quoted = {0};

    start = finder->marker && finder->marker < start ? finder->marker : start;
    text_shorten(&text, start, strlen(start), MAX_UNREADABLE);
    json_put_buf(&quoted, NULL, &text);
    return stop(finder, add_call(finder, start, start, UNREADABLE_CALL, json_of(&quoted)));
}

/* Calls in JSON. */

struct shape {
    char name[CALL_NAME_SIZE];
    const char *name_key;
    struct json arguments;
};

static struct shape shape_of(struct json object)
{
    struct shape shape = {0};
    char given[CALL_NAME_SIZE];

    for (const char *const *key = name_keys; *key && !*shape.name; key++) {
        json_copy(json_get(object, *key), given, sizeof(given));
        if (*call_name_read(given, shape.name))
            memcpy(shape.name, given, sizeof(given));
        shape.name_key = *key;
    }
    for (const char *const *key = argument_keys; *key && !shape.arguments.text; key++)
        shape.arguments = json_get(object, *key);
    return shape;
}

/* Whether an object with no marker may be either data or a call. A schema settles that itself. */
static bool is_doubtful(const struct finder *finder, struct json object, const struct shape *shape)
{
    if (json_present(finder->search->answer_schema) || finder->count)
        return false;
    if (is_tool(finder, shape->name))
        return fits(finder, shape->name, object, shape->name_key);
    return json_type(shape->arguments) >= JSON_STRING &&
           json_count(object) - !!json_get(object, "type").text - !!json_get(object, "id").text ==
               2;
}

/* {"NAME": {ARGUMENTS}} */
static bool take_keyed(struct finder *finder, struct json object, const char *start)
{
    struct json key = {0}, value = {0};
    char name[CALL_NAME_SIZE];

    if (json_count(object) != 1 || !json_next(object, &key, &value) ||
        !is_tool(finder, json_copy(key, name, sizeof(name))))
        return false;
    if (finder->marker && json_type(value) == JSON_OBJECT)
        return add_call(finder, start, start, name, value);
    bool plausible = json_type(value) == JSON_OBJECT ? fits(finder, name, value, "")
                                                     : strcmp(name, FINAL_ANSWER) == 0;
    return plausible && !finder->count && !json_present(finder->search->answer_schema) &&
           add_unreadable(finder, start);
}

/* Returns whether `value` is a call or holds any. */
static bool take_json(struct finder *finder, struct json value, const char *start, bool wrapped)
{
    struct shape shape = shape_of(value);
    bool found = false;

    json_each (item, value)
        found |= !finder->stopped && take_json(finder, item, start, wrapped);
    if (json_type(value) != JSON_OBJECT)
        return found;
    if (!*shape.name) {
        for (const char *const *key = FIELDS("tool_calls", "tool_uses", "tool_call",
                                             "function_call", "functionCall", "function", "action");
             *key && !found; key++)
            found = take_json(finder, json_get(value, *key), start, true);
        return found || take_keyed(finder, value, start);
    }
    bool known = is_tool(finder, shape.name);
    /* A tool's definition has a name and parameters too. */
    if (json_get(value, "description").text && json_get(shape.arguments, "properties").text)
        return false;
    if (shape.arguments.text && (known || finder->marker))
        return add_call(finder, start, start, shape.name, shape.arguments);
    if (finder->marker || (known && wrapped)) {
        scoped_buf struct buf rest = {0};
        json_put_except(&rest, NULL, value, FIELDS(shape.name_key));
        return add_call(finder, start, start, shape.name, json_of(&rest));
    }
    if (!is_doubtful(finder, value, &shape))
        return false;
    return known ? add_unreadable(finder, start)
                 : add_call(finder, start, start, shape.name, shape.arguments);
}

/* Whether the reply is nothing but the object at `at`, which was cut off. */
static bool is_whole_reply(const struct finder *finder, const char *at)
{
    const char *start = skip_space(finder->search->text), *inside = skip_space(at + 1);

    start = after_any(start, FIELDS("```json", "```", "[")) ?: start;
    return skip_space(start) == at && (*inside == '"' || *inside == '\'');
}

static const char *read_object(struct finder *finder, const char *at)
{
    scoped_buf struct buf object = {0};
    const char *end = at;

    if (finder->broken && at < finder->fault)
        return NULL;
    if (literal_read(&end, false, &object)) {
        if (take_json(finder, json_of(&object), at, false))
            return end;
        finder->saw_result = true;
        return finder->marker ? add_unreadable(finder, at) : end;
    }
    if (finder->marker || (!*end && is_whole_reply(finder, at)))
        return add_unreadable(finder, at);
    finder->broken = at;
    finder->fault = end;
    return NULL;
}

/* "name": "TOOL", in an object that could not be read. */
static bool names_tool(const struct finder *finder, const char *key, const char *at)
{
    char name[CALL_NAME_SIZE];

    if (!text_is_among(key, name_keys))
        return false;
    size_t len = strspn(at, " \n:=\\\"'“”");
    if (!memchr(at, ':', len) && !memchr(at, '=', len))
        return false;
    call_name_read(at + len, name);
    return is_tool(finder, name);
}

/* Calls whose name comes first. */

/* Steps over what stands between a name and its arguments. */
static const char *skip_separators(const char *at)
{
    char id[CALL_NAME_SIZE];
    struct tag tag;

    for (int i = 0; i < MAX_SEPARATORS; i++) {
        const char *next = skip_space(at);
        if (tag_read(next, &tag) && tag.is_token && !tag.closing && !tag_closes_call(&tag) &&
            !tag_opens_call(&tag) && !tag_is(&tag, FIELDS("parameter")))
            next = tag_is(&tag, FIELDS("CALL_ID")) ? call_name_read(tag.end, id) : tag.end;
        else if (*next == ':')
            next += 1 + strspn(next + 1, "0123456789");
        else
            next = after_any(next, FIELDS("```", "`", "**", "json", "code", "commentary", "✿ARGS✿",
                                          "action input", "tool input", "input", "with",
                                          "arguments", "parameters", "args", "="));
        if (!next)
            break;
        at = next;
    }
    return skip_space(at);
}

/* Python's arguments, from after the parenthesis. Gives their end, or NULL. */
static const char *read_python(const char *at, const char *tool, struct json schema,
                               struct buf *out)
{
    struct json properties = json_get(schema, "properties"), key = {0}, property = {0};
    bool positional = true;

    json_open(out, NULL, '{');
    for (at = skip_space(at); *at != ')'; at = skip_space(at + (*at == ','))) {
        scoped_buf struct buf value = {0};
        char name[CALL_NAME_SIZE];
        const char *equals = skip_blanks(call_name_read(at, name));
        bool named = *name && *equals == '=', spread = strncmp(at, "**", 2) == 0;
        at = named ? equals + 1 : spread ? at + 2 : at;
        if (!literal_read(&at, false, &value))
            return NULL;
        at = skip_space(at);
        if (*at != ',' && *at != ')')
            return NULL;
        bool is_all = !named && out->len == 1 && *at == ')' && *value.data == '{' &&
                      (strcmp(tool, FINAL_ANSWER) != 0 || json_get(json_of(&value), "answer").text);
        positional &= !named;
        if (spread || is_all)
            json_put_members(out, json_of(&value), NULL);
        else if (named || (positional && json_next(properties, &key, &property)))
            json_put(out, named ? name : json_copy(key, name, sizeof(name)), json_of(&value));
        else
            return NULL;
    }
    json_close(out, '}');
    return at + 1;
}

/* Reads the arguments that follow a name, in any notation. Gives their end; `at` if nothing there
 * looks like any, and NULL if they are damaged. */
static const char *read_arguments(const struct finder *finder, const char *name, const char *at,
                                  struct buf *out)
{
    struct json schema = schema_of(finder, name);
    const char *next = skip_separators(at);
    struct tag tag;

    if (*at == '(')
        return read_python(at + 1, name, schema, out);
    if (*next == '{')
        return literal_read(&next, next == at, out) ? next : NULL;
    if (!finder->marker || !tag_read(next, &tag) ||
        (!schema.text && (tag.is_token || tag.closing)) || (tag.closing && !tag_closes_call(&tag)))
        return at;
    const char *end = call_markup_read(next, schema, out);
    /* More arguments may have been meant to follow. */
    return end && finder->search->cut_short && !*skip_space(end) ? NULL : end;
}

/* The call whose name, which a marker introduced, ends at `at`. */
static const char *read_marked(struct finder *finder, const char *name, const char *at)
{
    scoped_buf struct buf arguments = {0};
    const char *end = read_arguments(finder, name, at, &arguments);

    if (!end)
        return add_unreadable(finder, at);
    /* In `function {"name": …}`, the word is no name. */
    struct shape inner = shape_of(json_of(&arguments));
    if (!arguments.len || (!is_tool(finder, name) && *inner.name && inner.arguments.text))
        return NULL;
    return add_call(finder, at, end, name, json_of(&arguments));
}

/* The start of the line, or as far back as matters. */
static const char *line_start(const struct finder *finder, const char *at)
{
    const char *start = at;

    while (start > finder->search->text && at - start < CALL_NAME_SIZE && start[-1] != '\n')
        start--;
    return start;
}

static bool is_announced(const char *line, const char *at)
{
    while (at > line && strchr(" :`*[", at[-1]))
        at--;
    const char *word = at;
    while (word > line && is_word_byte(word[-1]))
        word--;
    return after_any(word, FIELDS("calling", "call", "tool_call", "tool", "function", "action",
                                  "invoking", "invoke")) == at;
}

static bool starts_line(const char *line, const char *at)
{
    line += strspn(line, " \t>[`*-");
    return (after_any(line, FIELDS("print(")) ?: line) == at;
}

static bool starts_python_arguments(const char *at)
{
    char name[CALL_NAME_SIZE];

    at = skip_space(at);
    return !isalpha((unsigned char)*at) || *skip_blanks(call_name_read(at, name)) == '=';
}

/* Whether no sentence goes on after the call that ends at `at`. */
static bool stands_alone(const char *at)
{
    at += strspn(at, " \t)];`*.");
    return !*at || strchr("\n<,", *at);
}

static bool is_result_word(const char *word)
{
    for (const char *const *stem =
             FIELDS("result", "respon", "output", "observ", "return", "succe");
         *stem; stem++)
        if (strcasestr(word, *stem))
            return true;
    return strcasecmp(word, "user") == 0 || strcasecmp(word, "ipython") == 0;
}

/* Whether prose follows a Python call, which may then be an example in an answer. */
static bool prose_follows(const struct finder *finder, const char *at)
{
    char word[CALL_NAME_SIZE];

    at += strspn(at, " \t\r\n)];,`*.");
    call_name_read(after_any(at, FIELDS("print(")) ?: at, word);
    return *word && !is_tool(finder, word) && !is_result_word(word) && strcmp(word, "python") != 0;
}

/* Whether the reply breaks off with arguments for the name that ends at `at`, in mid-sentence. */
static bool ends_with_arguments(const struct finder *finder, const char *name, const char *at)
{
    scoped_buf struct buf arguments = {0};

    if (strnlen(at, MAX_UNREADABLE) == MAX_UNREADABLE || (*at == ':' && at[1] == ' '))
        return false;
    const char *end = read_arguments(finder, name, at, &arguments);
    return end && !*skip_space(end) && json_count(json_of(&arguments)) &&
           fits(finder, name, json_of(&arguments), "");
}

/* A tool's name with no marker before it is most often a word of the answer. */
static const char *read_unmarked(struct finder *finder, const char *name, const char *start,
                                 const char *at)
{
    scoped_buf struct buf arguments = {0};
    const char *line = line_start(finder, start);
    bool announced = is_announced(line, start), is_final = strcmp(name, FINAL_ANSWER) == 0;
    bool listed = finder->count && !finder->saw_words;
    bool glued = *at == '{' && (start == line || start[-1] != '`');
    bool python = *at == '(';

    /* A program, which this style of agent does not run. */
    if (python && start - line > 2 && start[-2] == '=' &&
        !memchr(line, '`', (size_t)(start - line)))
        return add_unreadable(finder, line);
    if (!announced && !glued && (!(listed || starts_line(line, start)) || *at == ':'))
        return !finder->count && ends_with_arguments(finder, name, at)
                   ? add_unreadable(finder, start)
                   : NULL;
    if (python && !is_final && !starts_python_arguments(at + 1))
        return NULL;
    const char *end = read_arguments(finder, name, at, &arguments);
    if (!end)
        return add_unreadable(finder, start);
    /* ReAct's input need not be JSON. */
    if (!arguments.len && after_any(skip_space(at), FIELDS("action input:")))
        return add_unreadable(finder, start);
    if (!arguments.len)
        return NULL;
    bool is_data = !announced && !glued && !python && !is_final &&
                   !fits(finder, name, json_of(&arguments), "");
    if (is_data || (!glued && !stands_alone(end))) {
        finder->saw_words = true;
        finder->saw_result |= is_data;
        return end;
    }
    start = starts_line(line, start) ? line : start;
    if (python && !is_final && !finder->count && prose_follows(finder, end))
        return add_unreadable(finder, start);
    return add_call(finder, start, end, name, json_of(&arguments));
}

/* Calls in YAML. They go back to the model, since a bare value may be read in several ways and
 * nothing marks where the call ends. */

/* Copies the key that starts the line, or "". Gives the start of its value. */
static const char *read_yaml_key(const char *line, char key[CALL_NAME_SIZE])
{
    const char *colon = call_name_read(line + strspn(line, " \t-"), key);

    if (*colon != ':' || (colon[1] && !isspace((unsigned char)colon[1])))
        *key = '\0';
    return *key ? colon + 1 + strspn(colon + 1, " \t'\"") : NULL;
}

/* Whether one of the few lines around `line` starts a call's arguments. */
static bool has_yaml_arguments(const struct finder *finder, const char *line)
{
    const char *text = finder->search->text, *at = line - MIN(line - text, YAML_REACH);
    char key[CALL_NAME_SIZE];

    for (; *at && at - line < YAML_REACH; at++)
        if ((at == text || at[-1] == '\n') && read_yaml_key(at, key) &&
            text_is_among(key, argument_keys))
            return true;
    return false;
}

/* Whether the word from `start` to `end` names the tool of such a call, as a key or as a value. */
static bool is_yaml_call(const struct finder *finder, const char *name, const char *start,
                         const char *end)
{
    const char *rest = end + strspn(end, ":'\" \t\r");
    bool is_final = strcmp(name, FINAL_ANSWER) == 0, ends = !*rest || *rest == '\n';
    char key[CALL_NAME_SIZE], next[CALL_NAME_SIZE];

    if (!ends && !is_final)
        return false;
    const char *line = line_start(finder, start), *value = read_yaml_key(line, key);
    bool is_key = *end == ':' && strcmp(key, name) == 0;
    if (!is_key && (!ends || value != start || !text_is_among(key, name_keys)))
        return false;
    read_yaml_key(skip_space(rest), next);
    bool takes_next = json_get(json_get(schema_of(finder, name), "properties"), next).text;
    if (!is_tool(finder, name))
        return !is_key && strcmp(next, "arguments") == 0;
    if (is_key)
        return is_final || takes_next || text_is_among(next, argument_keys);
    /* A tool's definition has a name and parameters too. */
    return takes_next || !*next ||
           (strcmp(next, "description") != 0 && has_yaml_arguments(finder, line));
}

static const char *read_word(struct finder *finder, const char *at)
{
    char name[CALL_NAME_SIZE];
    const char *end = after_any(at, FIELDS("to=functions.")), *next = NULL;

    if (end) {
        finder->marker = finder->marker ?: at;
        return end;
    }
    end = call_name_read(at, name);
    if (finder->broken && names_tool(finder, name, end))
        return add_unreadable(finder, finder->broken);
    if (finder->marker)
        next = strcmp(name, "print") == 0 && !is_tool(finder, name)
                   ? NULL
                   : read_marked(finder, name, end);
    else if (is_tool(finder, name))
        next = read_unmarked(finder, name, at, end);
    if (!next && !finder->marker && is_yaml_call(finder, name, at, end))
        return add_unreadable(finder, line_start(finder, at));
    if (!next && finder->marker && ++finder->stray_words > MAX_STRAY_WORDS)
        return add_unreadable(finder, at);
    if (!next && !finder->marker) {
        finder->saw_result |= is_result_word(name);
        finder->saw_words |=
            !after_any(name, FIELDS("json", "print", "call", "action", "assistant"));
    }
    return next ?: end;
}

/* Markup. */

static bool is_mention(const struct finder *finder, const char *at, const struct tag *tag)
{
    if (at == finder->search->text)
        return false;
    if (strchr("`'\"", at[-1]))
        return *tag->end == at[-1];
    char word[CALL_NAME_SIZE];
    const char *end = call_name_read(skip_blanks(tag->end), word);
    return at[-1] == ' ' && !*tag->label && *tag->end && strchr(" .,", *tag->end) &&
           !is_tool(finder, word) && !strchr("{[<(", *skip_blanks(end) ?: ' ');
}

/* <tool_name>NAME</tool_name> */
static const char *read_name_element(struct finder *finder, const struct tag *opener)
{
    char name[CALL_NAME_SIZE];
    struct tag closer;

    if (!tag_read(skip_space(call_name_read(skip_space(opener->end), name)), &closer) ||
        !closer.closing || !*name)
        return NULL;
    if (!finder->marker && !is_tool(finder, name))
        return NULL;
    finder->marker = finder->marker ?: opener->end - strlen(opener->name) - strlen("<>");
    return read_marked(finder, name, closer.end) ?: closer.end;
}

static const char *read_tag(struct finder *finder, const char *at)
{
    scoped_buf struct buf arguments = {0};
    struct tag tag;

    if (!tag_read(at, &tag))
        return NULL;
    if (is_mention(finder, at, &tag))
        return tag.end;
    if (!tag.closing && !tag.is_token && is_tool(finder, tag.name) && !*tag.label) {
        const char *end = call_markup_read_element(&tag, schema_of(finder, tag.name), &arguments);
        return end ? add_call(finder, at, end, tag.name, json_of(&arguments))
                   : add_unreadable(finder, at);
    }
    if (tag_opens_call(&tag) || after_any(at, FIELDS("<｜DSML｜"))) {
        finder->marker = finder->marker ?: at;
        if (*tag.label && tag.empty)
            return add_call(finder, at, tag.end, tag.label, (struct json){0});
        return *tag.label ? read_marked(finder, tag.label, tag.end) ?: add_unreadable(finder, at)
                          : tag.end;
    }
    if (finder->marker && tag_closes_call(&tag))
        return add_unreadable(finder, at);
    finder->saw_result |= is_result_word(tag.name);
    bool names = tag_is(&tag, FIELDS("tool_name", "function_name", "function")) ||
                 (finder->marker && tag_is(&tag, FIELDS("name", "tool")));
    return (names && !tag.closing ? read_name_element(finder, &tag) : NULL) ?: tag.end;
}

static const char *read_fence(struct finder *finder, const char *at)
{
    char label[CALL_NAME_SIZE];

    if (run_length(at) < FENCE_MIN)
        return NULL;
    const char *end = call_name_read(at + run_length(at), label);
    if (!ends_line(end))
        return at + run_length(at);
    if (after_any(label, FIELDS("tool_code", "tool_call", "tool_use", "function_call")))
        finder->marker = finder->marker ?: at;
    finder->saw_result |= is_result_word(label);
    return end;
}

static const char *read_next(struct finder *finder, const char *at)
{
    const char *end = after_any(at, FIELDS("✿FUNCTION✿"));

    if (end) {
        finder->marker = finder->marker ?: at;
        return end;
    }
    if (*at == '{')
        return read_object(finder, at);
    if (*at == '<' || *at == '[')
        return read_tag(finder, at);
    if (*at == '`')
        return read_fence(finder, at);
    finder->saw_words |= !finder->marker && !isascii(*at);
    return is_word_byte(*at) ? read_word(finder, at) : NULL;
}

/* Leaves out what opens a list or a fence. */
static size_t length_of_words(const char *text, const char *end)
{
    while (end > text && strchr(" \t\r\n[", end[-1]))
        end--;
    const char *line = end;
    while (line > text && line[-1] != '\n')
        line--;
    if (strncmp(line, "```", FENCE_MIN) == 0)
        end = line - (line > text);
    return (size_t)(end - text);
}

size_t text_calls_find(struct buf *out, const struct call_search *search)
{
    scoped_buf struct buf offered = {0};
    struct finder finder = {search, out};

    calling_put_tools(&offered, NULL, search->tools, search->answer_schema);
    json_each (tool, json_of(&offered)) {
        scoped_free char *name = json_strdup(json_get(tool, "name"));
        struct json schema = json_get(tool, "parameters");
        if (name && !is_tool(&finder, name))
            map_put(&finder.schemas, name, xnew(struct json, schema.text, schema.len));
    }
    json_open(out, NULL, '[');
    for (const char *at = search->text; *at && !finder.stopped;)
        at = read_next(&finder, at) ?: at + 1;
    if (finder.marker)
        add_unreadable(&finder, finder.marker);
    json_close(out, ']');
    map_free_with_values(&finder.schemas);
    return finder.count ? length_of_words(search->text, finder.first) : strlen(search->text);
}
