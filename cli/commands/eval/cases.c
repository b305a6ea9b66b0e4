#include "cli/commands/eval/cases.h"

#include "base/json/fields.h"
#include "base/mem.h"
#include "cli/client/input.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#define TOLERANCE 1e-6

static struct eval_case *add_case(struct eval_cases *cases, char *label, struct json expected)
{
    struct eval_case *added = array_push(cases->items, cases->count);

    added->label = label;
    json_put_optional(&added->expected, NULL, expected);
    json_open(&added->request, NULL, '{');
    json_put_str(&added->request, "writes", "deny");
    json_open(&added->request, "metadata", '{');
    json_put_str(&added->request, "eval_case", label);
    json_close(&added->request, '}');
    return added;
}

/* Public task sets say "question" and "answer". */
static struct json either(struct json line, const char *key, const char *other)
{
    return json_get(line, json_get(line, key).text ? key : other);
}

/* Appends the number that `text` spells, perhaps with commas between thousands; or nothing. */
static void add_number(struct buf *out, const char *text, size_t len)
{
    scoped_buf struct buf plain = {0};
    struct json number = {0};

    for (size_t i = 0; i < len; i++)
        if (text[i] != ',' || !i || !isdigit((unsigned char)text[i - 1]) ||
            strspn(text + i + 1, "0123456789") != 3)
            buf_putc(&plain, text[i]);
    json_parse(buf_str(&plain), plain.len, &number, IGNORE_ERROR);
    if (json_type(number) == JSON_NUMBER)
        buf_add(out, number.text, number.len);
}

/* A line whose right answer stands under another name would never be checked. */
static int refuse_other_name(struct json line, struct error *err)
{
    static const char *const stems[] = {"expect", "answer", "solution", "target",   "gold",
                                        "truth",  "label",  "output",   "reference"};

    json_each_member (key, value, line) {
        scoped_free char *name = json_strdup(key);
        for (size_t i = 0; i < countof(stems); i++)
            if (strcasestr(name, stems[i]))
                return error_set(err, ERR_INVALID, "usage",
                                 "\"%.60s\" is not read; name the right answer \"expected\"", name);
    }
    return 0;
}

/* GSM8K gives the working, and then "#### 56"; MATH puts the result in \boxed{}. */
static int read_expected(struct json line, struct buf *out, struct error *err)
{
    struct json given = either(line, "expected", "answer");
    scoped_free char *text = json_strdup(given);
    const char *mark = NULL;

    if (!given.text)
        return refuse_other_name(line, err);
    for (const char *at = text; at && *at; at++)
        if (strncmp(at, "####", 4) == 0 || strncmp(at, "\\boxed{", 7) == 0)
            mark = at;
    if (mark) {
        const char *result = mark + (*mark == '#' ? strlen("####") : strlen("\\boxed{"));
        result += strspn(result, " $");
        add_number(out, result, *mark == '#' ? strlen(result) : strcspn(result, "}"));
    }
    bool is_worked = mark || (text && strstr(text, "<<") && strstr(text, ">>"));
    if (!out->len && is_worked && !json_get(line, "expected").text)
        return error_set(err, ERR_INVALID, "usage",
                         "\"answer\" is a worked solution with no number after #### or in "
                         "\\boxed{}; give the result alone as \"expected\"");
    if (!out->len)
        json_put(out, NULL, given);
    return 0;
}

/* The parser sees one line at a time, and calls each the first. */
static int drop_line_number(struct error *err)
{
    static const char words[] = "line 1, ";
    char *at = strstr(err->message, words);

    if (at)
        memmove(at, at + strlen(words), strlen(at + strlen(words)) + 1);
    return -1;
}

static int read_line(struct eval_cases *cases, const char *text, size_t len, size_t number,
                     struct error *err)
{
    static const char *const passed_on[] = {"variables", "inputs", "images"};
    struct json line;

    if (text[strspn(text, " \t")] == '[')
        return error_set(err, ERR_INVALID, "usage", "expected one object a line, not an array");
    if (json_parse(text, len, &line, err) < 0)
        return drop_line_number(err);
    struct json task = either(line, "task", "question"), id = json_get(line, "id");
    if (json_type(task) != JSON_STRING || json_is(task, ""))
        return error_set(err, ERR_INVALID, "usage",
                         "expected an object with a \"task\" or a \"question\"");
    scoped_buf struct buf expected = {0};
    if (read_expected(line, &expected, err) < 0)
        return -1;
    char *label = json_type(id) == JSON_NUMBER ? xmemdup(id.text, id.len) : json_strdup(id);
    struct eval_case *added =
        add_case(cases, label ? label : xprintf("line %zu", number), json_of(&expected));
    json_put(&added->request, "task", task);
    for (size_t i = 0; i < countof(passed_on); i++)
        json_put_optional(&added->request, passed_on[i], json_get(line, passed_on[i]));
    json_close(&added->request, '}');
    return 0;
}

int eval_cases_read(struct eval_cases *cases, const char *path, struct error *err)
{
    scoped_buf struct buf text = {0};
    size_t number = 0;

    if (read_text_file(path, &text, err) < 0)
        return -1;
    for (const char *line = buf_str(&text); *line;) {
        size_t len = strcspn(line, "\n");
        number++;
        if (strspn(line, " \t") < len && read_line(cases, line, len, number, err) < 0)
            return error_set(err, ERR_INVALID, "usage", "%s, line %zu: %s", path, number,
                             err->message);
        line += len + (line[len] == '\n');
    }
    return 0;
}

int eval_cases_add_run(struct eval_cases *cases, struct client *client, const char *id,
                       struct error *err)
{
    scoped_response struct response run = {0};

    if (!id_valid("run", id))
        return usage_error(err, "'%s' is not a run's id", id);
    if (client_get(client, &run, err, "/v1/runs/%s", id) < 0)
        return -1;
    bool succeeded = json_is(json_get(run.json, "status"), "succeeded");
    struct eval_case *added =
        add_case(cases, xstrdup(id), succeeded ? json_get(run.json, "answer") : (struct json){0});
    memcpy(added->run, id, strlen(id) + 1);
    json_put_bool(&added->request, "trial", true);
    json_close(&added->request, '}');
    return 0;
}

void eval_cases_free(struct eval_cases *cases)
{
    for (size_t i = 0; i < cases->count; i++) {
        free(cases->items[i].label);
        buf_free(&cases->items[i].request);
        buf_free(&cases->items[i].expected);
    }
    free(cases->items);
}

static void add_trimmed(struct buf *out, struct json string)
{
    json_decode(string, out);
    buf_drop(out, strspn(buf_str(out), " \t\r\n"));
    while (out->len && isspace((unsigned char)out->data[out->len - 1]))
        buf_truncate(out, out->len - 1);
}

/* The number that the value is or spells, which may point into `room`; or absent. */
static struct json as_number(struct json value, struct buf *room)
{
    scoped_buf struct buf text = {0};

    if (json_type(value) == JSON_NUMBER)
        return value;
    json_decode(value, &text);
    add_number(room, buf_str(&text), text.len);
    return json_of(room);
}

static bool is_whole(struct json number)
{
    for (size_t i = 0; i < number.len; i++)
        if (strchr(".eE", number.text[i]))
            return false;
    return true;
}

static bool numbers_match(struct json expected, struct json answer)
{
    double wanted = json_double(expected, NAN), got = json_double(answer, NAN);

    if (is_whole(expected) && is_whole(answer))
        return json_same(expected, answer);
    /* Whole values have no rounding to forgive, however large. */
    if (wanted == floor(wanted) && got == floor(got))
        return wanted == got;
    return fabs(wanted - got) <= TOLERANCE * fabs(wanted);
}

static bool containers_match(struct json expected, struct json answer)
{
    struct json other = {0};

    if (json_count(expected) != json_count(answer))
        return false;
    json_each (item, expected)
        if (!json_next(answer, NULL, &other) || !eval_answer_matches(item, other))
            return false;
    json_each_member (key, item, expected) {
        scoped_free char *name = json_strdup(key);
        if (!eval_answer_matches(item, json_get(answer, name)))
            return false;
    }
    return true;
}

bool eval_answer_matches(struct json expected, struct json answer)
{
    scoped_buf struct buf left = {0};
    scoped_buf struct buf right = {0};

    if (json_type(expected) == JSON_NUMBER || json_type(answer) == JSON_NUMBER) {
        struct json wanted = as_number(expected, &left), got = as_number(answer, &right);
        return wanted.text && got.text && numbers_match(wanted, got);
    }
    if (json_type(expected) != json_type(answer))
        return false;
    if (json_type(expected) != JSON_STRING)
        return json_type(expected) >= JSON_ARRAY ? containers_match(expected, answer)
                                                 : json_same(expected, answer);
    add_trimmed(&left, expected);
    add_trimmed(&right, answer);
    return json_same(json_of(&left), json_of(&right));
}
