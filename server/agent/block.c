#include "server/agent/block.h"

#include "base/mem.h"
#include "server/agent/channel.h"
#include "server/agent/markup.h"

#include <ctype.h>
#include <string.h>

/* Steps over the string that starts at `at`. One that never ends is taken for stray quotes, so
 * that the block still ends at its closer and Python reports the mistake. */
static const char *skip_string(struct lexer *lexer, const char *at)
{
    bool triple = at[1] == at[0] && at[2] == at[0];
    size_t width = triple ? 3 : 1;
    const char **known = &lexer->unterminated_until[*at == '"'][triple];
    if (*known && at < *known)
        return at + width;

    const char *end = at + width;
    for (; *end && (triple || *end != '\n'); end++) {
        if (*end == '\\' && end[1])
            end++;
        else if (*end == *at && strncmp(end, at, width) == 0)
            return end + width;
    }
    *known = end;
    return at + width;
}

static bool ends_reply(const char *at)
{
    return *skip_space(at) == '\0';
}

/* A comment hides marks, but for a closer that is glued to its last word and pairs with nothing
 * in it. Gives that closer, or the comment's end. */
static const char *skip_comment(const char *at, char mark)
{
    const char *end = strchrnul(at, '\n');
    const char *closer = mark == '<' ? "</code>" : "```";
    const char *opener = mark == '<' ? "<code>" : "```";
    size_t len = strlen(closer);
    if (mark == '~' || (size_t)(end - at) <= len)
        return end;

    const char *last = end - len;
    bool glued = memcmp(last, closer, len) == 0 && !strchr(" \t#`", last[-1]);
    return glued && !memmem(at, (size_t)(last - at), opener, strlen(opener)) ? last : end;
}

/* Each of these gives where prose resumes if the block ends at `at`, and otherwise NULL. `first`
 * says that `at` is the first thing on its line. */

static const char *fence_closer(const char *at, bool first, char mark)
{
    const char *end = at + run_length(at);
    struct fence fence;

    if (!markup_fence(at, &fence)) {
        bool damaged = *at == '`' ? first || end - at > 1 || ends_reply(end) : first && mark == '~';
        return damaged && ends_line(end) ? end : NULL;
    }
    bool opens_next = fence.language != LANGUAGE_NONE && fence.alone;
    if (*at == '~' && !ends_line(end) && !(first && opens_next && mark == '~'))
        return NULL; /* `~~~x` is Python. */
    bool labelled =
        fence.language == LANGUAGE_PYTHON || (first && fence.body == end + strcspn(end, " \n"));
    return opens_next && labelled ? at : end;
}

static const char *tag_closer(const char *at, bool first)
{
    const char *end = markup_closing_tag(at, "code");
    if (end || (end = markup_opening_tag(at, "end_code")))
        return end;
    if (markup_reasoning_closer(at))
        return at;
    if (first && (markup_opening_tag(at, "code") || markup_reasoning_opener(at)))
        return at;

    /* What is left of a closer: "</cod", "</python>", "<end_co" or, on the last line, "<". */
    bool slash = at[1] == '/' || at[1] == '\\';
    end = at + 1 + slash;
    while (isalpha((unsigned char)*end) || *end == '_')
        end++;
    if (slash)
        return ends_line(end + (*end == '>')) ? end + (*end == '>') : NULL;
    bool fragment = strncmp(at, "<end_code", (size_t)(end - at)) == 0;
    return (first || at[-1] == ')') && fragment && ends_reply(end) ? end : NULL;
}

static const char *closer(const char *at, bool first, char mark)
{
    struct token token;

    /* A block may be there to show a chat template, so a token inside one need not end the turn. */
    if (channel_token(at, &token) && (token.kind < TOKEN_FILLER || ends_reply(token.end)))
        return at;
    if (*at == '`' || *at == '~')
        return fence_closer(at, first, mark);
    if (*at == '<')
        return tag_closer(at, first);
    if (first && mark == '`' && strncmp(at, "'''", 3) == 0 && ends_reply(at + 3))
        return at + 3;
    return markup_reasoning_closer(at) ? at : NULL;
}

/* Whether a line is the model's prose, if the block turns out to lack a closer. In a block that
 * has one, "Observation: x" is an annotation. */
static bool may_be_prose(const char *line)
{
    if (strncmp(line, "Thought:", 8) == 0)
        return true;
    bool heading = isupper((unsigned char)*line) || *line == '*' || *line == '<';
    const char *rest = heading ? markup_observation(line) : NULL;
    if (!rest || strncmp(line, "Observation", 11) == 0)
        return rest != NULL;
    return rest[strcspn(rest, "=\n")] != '='; /* Not "Result: int = 3". */
}

static const char *skip_token(struct lexer *lexer, const char *at, char mark)
{
    if (*at == '\'' || *at == '"')
        return skip_string(lexer, at);
    if (*at == '#')
        return skip_comment(at, mark);
    return at + (*at == '`' || *at == '~' ? run_length(at) : 1);
}

struct block block_scan(struct lexer *lexer, const char *start, char mark)
{
    const char *at = start;
    const char *resume = NULL;
    const char *prose = NULL;
    const char *observation = NULL;
    bool first = false;
    bool certain = false;

    while (*at && !(resume = closer(at, first, mark))) {
        if (*at == '\n' && !observation && may_be_prose(at + 1)) {
            const char *heading_end = markup_observation(at + 1);
            prose = prose ? prose : at;
            observation = heading_end ? at : NULL;
            certain = heading_end && (ends_line(heading_end) || !isupper((unsigned char)at[1]));
        }
        first = *at == '\n' || (first && (*at == ' ' || *at == '\t'));
        at = skip_token(lexer, at, mark);
    }

    bool closed = resume && resume != at;
    struct block block = {.start = start, .end = at, .resume = resume ? resume : at};
    /* The closer may be inside a string that was cut, or be the start of a comparison. */
    block.open = !*at || (*at == '<' && !at[1]) || lexer->unterminated_until[0][1] > at ||
                 lexer->unterminated_until[1][1] > at;
    if (prose && (certain || !closed)) {
        block.end = prose;
        block.observation = observation;
        block.open = false;
    }
    return block;
}

/* The first line that holds more than blanks or a comment. */
static const char *first_statement(const char *text)
{
    const char *line = text;
    while (*line && (ends_line(line) || *skip_blanks(line) == '#')) {
        line = strchrnul(line, '\n');
        line += *line == '\n';
    }
    return line;
}

static size_t indentation(const char *line, size_t limit)
{
    size_t len = (size_t)(skip_blanks(line) - line);
    return len < limit ? len : limit;
}

/* A block in a list is indented as a whole, the inside of its strings too. */
static void remove_margin(struct buf *out, const char *text, size_t margin)
{
    margin = indentation(first_statement(text), margin);
    for (const char *line = text; *line;) {
        line += indentation(line, margin);
        const char *end = strchrnul(line, '\n');
        end += *end == '\n';
        buf_add(out, line, (size_t)(end - line));
        line = end;
    }
}

/* Indentation beyond the margin is the code's own, so strings keep theirs. */
static void dedent(struct buf *out, const char *text)
{
    struct lexer lexer = {0};
    size_t depth = indentation(first_statement(text), strlen(text));

    for (const char *line = text; *line;) {
        line += indentation(line, depth);
        const char *end = line;
        while (*end && *end != '\n')
            end = skip_token(&lexer, end, '~');
        end += *end == '\n';
        buf_add(out, line, (size_t)(end - line));
        line = end;
    }
}

static bool has_prompt(const char *at, const char *prompt)
{
    return strncmp(at, prompt, 3) == 0 && (at[3] == ' ' || ends_line(at + 3));
}

/* Keeps what was typed in an interactive session, and drops what it is said to have printed. */
static void remove_prompts(struct buf *out, const char *text)
{
    bool typing = false;
    for (const char *line = text; *line;) {
        const char *at = skip_blanks(line);
        const char *end = strchrnul(line, '\n');
        end += *end == '\n';
        typing = has_prompt(at, ">>>") || (typing && has_prompt(at, "..."));
        if (typing) {
            at += at[3] == ' ' ? 4 : 3;
            buf_add(out, at, (size_t)(end - at));
        }
        line = end;
    }
}

void block_add_source(struct buf *out, const struct block *block, size_t margin)
{
    scoped_free char *text = xmemdup(block->start, (size_t)(block->end - block->start));
    scoped_buf struct buf source = {0};

    if (has_prompt(skip_blanks(first_statement(text)), ">>>")) {
        remove_prompts(&source, text);
    } else {
        scoped_buf struct buf flush = {0};
        remove_margin(&flush, text, margin);
        dedent(&source, buf_str(&flush));
    }

    const char *start = buf_str(&source);
    const char *end = start + source.len;
    while (start < end && ends_line(start))
        start = strchrnul(start, '\n') + (strchrnul(start, '\n') < end);
    while (end > start && isspace((unsigned char)end[-1]))
        end--;
    if (start == end)
        return;
    if (out->len)
        buf_putc(out, '\n');
    buf_add(out, start, (size_t)(end - start));
}
