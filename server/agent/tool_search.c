/* What the functions of tool_index.h answer. */
#include "base/json/write.h"
#include "base/map.h"
#include "base/mem.h"
#include "base/text.h"
#include "server/agent/signature.h"
#include "server/agent/tool_index.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#define DEFAULT_RESULTS 10
#define MAX_WORDS 16
#define MAX_ARGUMENTS_SHOWN 8
#define MAX_LINE 200
#define DESCRIPTION_BYTES (12 * KIB) /* Fits in an observation. */

/* How much a word counts, by where it is found. */
enum {
    IN_DOCS = 1,
    IN_TAG = 2,
    IN_NAME = 4
};

struct query {
    char *words[MAX_WORDS];
    size_t found_in[MAX_WORDS]; /* How many tools have each. */
    size_t count;
};

struct candidate {
    struct json pinned, today;
    char *name;
    unsigned char weights[MAX_WORDS];
    double score;
};

static bool is_word_byte(char byte)
{
    return isalnum((unsigned char)byte) || (unsigned char)byte >= 0x80;
}

/* Splits listOrders as it does list_orders, and lets "orders" find "order". */
static void read_words(struct query *query, const char *text)
{
    while (*text && query->count < MAX_WORDS) {
        size_t len = 0;
        while (is_word_byte(text[len]) &&
               !(len && isupper((unsigned char)text[len]) && islower((unsigned char)text[len - 1])))
            len++;
        size_t stem = len - (len > 3 && text[len - 1] == 's');
        if (len > 1)
            query->words[query->count++] = xmemdup(text, stem);
        text += len ?: 1;
    }
}

static void weigh(struct candidate *candidate, struct query *query)
{
    scoped_free char *docs = json_strdup(json_get(candidate->today, "description")) ?: xstrdup("");
    scoped_free char *tag = json_strdup(json_get(candidate->today, "tag")) ?: xstrdup("");
    scoped_free char *server = json_strdup(json_get(candidate->pinned, "server")) ?: xstrdup("");
    char *result = strstr(docs, "\nReturns ");

    if (result)
        *result = '\0';
    for (size_t i = 0; i < query->count; i++) {
        const char *word = query->words[i];
        int weight = (strcasestr(candidate->name, word) ? IN_NAME : 0) +
                     (strcasestr(tag, word) || strcasestr(server, word) ? IN_TAG : 0) +
                     (strcasestr(docs, word) ? IN_DOCS : 0);
        candidate->weights[i] = (unsigned char)weight;
        query->found_in[i] += weight > 0;
    }
}

/* Of two that match alike, the shorter name has less that was not asked for. */
static int compare(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    size_t a_len = strlen(a->name), b_len = strlen(b->name);

    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    return a_len != b_len ? (a_len < b_len ? -1 : 1) : strcmp(a->name, b->name);
}

static void add_line(struct buf *out, const struct candidate *candidate)
{
    struct json schema = json_get(candidate->pinned, "parameters");
    struct json required = json_get(schema, "required");
    scoped_free char *docs = json_strdup(json_get(candidate->today, "description")) ?: xstrdup("");
    size_t shown = 0, len = strcspn(docs, "\n");

    buf_printf(out, "%s(", candidate->name);
    json_each (name, required) {
        if (shown == MAX_ARGUMENTS_SHOWN)
            break;
        buf_puts(out, shown++ ? ", " : "");
        json_decode(name, out);
    }
    if (shown < json_count(json_get(schema, "properties")))
        buf_puts(out, shown ? ", ..." : "...");
    for (len = len < MAX_LINE ? len : MAX_LINE; ((unsigned char)docs[len] & 0xC0) == 0x80;)
        len--;
    buf_printf(out, ")  # %s%.*s\n",
               json_is(json_get(candidate->pinned, "effect"), "read") ? "" : "write: ", (int)len,
               docs);
}

static void add_best(struct buf *out, struct candidate *candidates, size_t count,
                     const struct query *query, size_t limit)
{
    size_t matching = 0;

    /* A rare word says more than a common one. */
    for (size_t i = 0; i < count; i++) {
        for (size_t k = 0; k < query->count; k++)
            if (candidates[i].weights[k])
                candidates[i].score += sqrt(candidates[i].weights[k]) *
                                       log(1 + (double)count / (double)query->found_in[k]);
        matching += candidates[i].score > 0 || !query->count;
    }
    if (count)
        qsort(candidates, count, sizeof(*candidates), compare);
    for (size_t i = 0; i < matching && i < limit; i++)
        add_line(out, &candidates[i]);
    if (matching > limit)
        buf_printf(out, "And %zu more that match less well.\n", matching - limit);
    if (!matching)
        buf_puts(out, "No function matches. Try other words.\n");
}

static void search(struct buf *out, const struct tool_index *index, struct json arguments)
{
    scoped_free char *text = json_strdup(json_get(arguments, "query"));
    scoped_tools_by_name struct map today = tools_by_name(index->today->tools);
    scoped_free struct candidate *candidates = NULL;
    struct query query = {0};
    size_t count = 0;

    read_words(&query, text ?: "");
    json_each (tool, index->pinned) {
        scoped_free char *name = json_strdup(json_get(tool, "name"));
        const struct json *whole = name && tool_is_deferred(tool) ? map_get(&today, name) : NULL;
        if (!whole)
            continue;
        struct candidate *candidate = array_push(candidates, count);
        *candidate = (struct candidate){tool, *whole, xstrdup(name)};
        weigh(candidate, &query);
    }
    add_best(out, candidates, count, &query,
             (size_t)json_int(json_get(arguments, "limit"), DEFAULT_RESULTS));
    for (size_t i = 0; i < count; i++)
        free(candidates[i].name);
    for (size_t i = 0; i < query.count; i++)
        free(query.words[i]);
}

static int describe(struct buf *out, const struct tool_index *index, const char *name,
                    struct error *err)
{
    scoped_buf struct buf unbound = {0}, text = {0};

    json_each (tool, index->pinned) {
        if (!json_is(json_get(tool, "name"), name))
            continue;
        struct json today = json_get(index->today->tools, name);
        if (tool_is_deferred(tool) && !today.text)
            return error_set(err, ERR_UNAVAILABLE, "tool_unavailable",
                             "The tool %s is not configured now", name);
        if (tool_is_deferred(tool))
            tool_put_unbound(&unbound, today, json_get(index->bind, name));
        signature_write(&text, unbound.len ? json_of(&unbound) : tool);
        text_shorten(out, text.data, text.len, DESCRIPTION_BYTES);
        return 0;
    }
    return error_set(err, ERR_NOT_FOUND, "tool_not_granted", "There is no function named %.200s",
                     name);
}

int tool_index_answer(struct buf *out, const struct tool_index *index, struct json function,
                      struct json arguments, struct error *err)
{
    scoped_free char *name = json_strdup(json_get(arguments, "name"));

    /* A call through it has become a call of the tool itself, unless there is no such tool. */
    if (tool_index_calls(function))
        return error_set(err, ERR_NOT_FOUND, "tool_not_granted",
                         "There is no function named %.200s that can be called in this way",
                         name ?: "");
    if (!json_is(json_get(function, "action"), "search"))
        return describe(out, index, name ?: "", err);
    search(out, index, arguments);
    return 0;
}
