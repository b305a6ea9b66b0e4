#include "server/agent/reply.h"

#include "server/agent/block.h"
#include "server/agent/calls/call_markup.h"
#include "server/agent/calls/literal.h"
#include "server/agent/channel.h"
#include "server/agent/markup.h"

#include <ctype.h>
#include <string.h>

#define SHORT_STRING 80

/* How surely a block is meant to run. Only the blocks of the best rank in a reply do. */
enum rank {
    RANK_LABELLED,
    RANK_UNLABELLED,
    RANK_INLINE, /* At the end of a line of prose. */
    RANK_COUNT,
};

/* Walks the prose of a reply once. Each read_ function takes the place of a possible mark, and
 * gives the place to go on from, or NULL if there is no such mark. */
struct parser {
    const char *text;
    struct reply *reply;
    struct lexer lexer;
    struct buf code[RANK_COUNT];
    enum rank open_rank; /* Of the block that the reply ended in, or RANK_COUNT. */

    const char *line;      /* The current line, or what follows a mark on it. */
    const char *line_text; /* Its first byte that is not indentation or a list's bullet. */
    const char *line_end;
    const char *copied;      /* Text before this has been added to `said`, or left out of it. */
    const char *observation; /* Nothing from here on counts. */
    bool reasoned;           /* A reasoning section has ended. */

    /* The next closers, or the text's end. Kept so that no search is made twice. */
    const char *code_closer;
    const char *reasoning_closer;
    const char *no_object_until;
};

/* Gives the text as markup.h wants it. Python reads every line end as "\n" too, and a NUL's
 * escape means the same in a string. */
static void normalise(struct buf *out, const char *text, size_t len)
{
    size_t at = len >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    for (; at < len; at++) {
        if (text[at] == '\0')
            buf_puts(out, "\\x00");
        else if (text[at] != '\r')
            buf_putc(out, text[at]);
        else if (at + 1 == len || text[at + 1] != '\n')
            buf_putc(out, '\n');
    }
}

static void add_trimmed(struct buf *out, const char *start, const char *end)
{
    while (start < end && isspace((unsigned char)*start))
        start++;
    while (end > start && isspace((unsigned char)end[-1]))
        end--;
    if (start < end && out->len)
        buf_putc(out, '\n');
    buf_add(out, start, (size_t)(end - start));
}

static void say_until(struct parser *parser, const char *end)
{
    buf_add(&parser->reply->words, parser->copied, (size_t)(end - parser->copied));
    if (parser->observation && parser->observation < end)
        end = parser->observation;
    if (parser->copied < end)
        add_trimmed(&parser->reply->said, parser->copied, end);
}

/* Leaves out the text from `at` to `resume`, of which that from `body` to `end` is reasoning. */
static const char *take_reasoning(struct parser *parser, const char *at, const char *body,
                                  const char *end, const char *resume)
{
    say_until(parser, at);
    if (!parser->observation)
        add_trimmed(&parser->reply->reasoning, body, end);
    parser->reasoned = true;
    return parser->copied = resume;
}

/* Some chat templates put the opener in the prompt, so that the reply starts inside a section. */
static void take_all_as_reasoning(struct parser *parser, const char *end)
{
    for (enum rank rank = RANK_LABELLED; rank < RANK_COUNT; rank++)
        buf_free(&parser->code[rank]);
    say_until(parser, end);
    add_trimmed(&parser->reply->reasoning, buf_str(&parser->reply->words),
                buf_str(&parser->reply->words) + parser->reply->words.len);
    buf_free(&parser->reply->said);
    buf_free(&parser->reply->words);
    parser->open_rank = RANK_COUNT;
    parser->observation = NULL;
    parser->reasoned = true;
    parser->copied = end;
}

static enum rank best_rank(const struct parser *parser)
{
    enum rank rank = RANK_LABELLED;
    while (rank < RANK_COUNT && parser->code[rank].len == 0)
        rank++;
    return rank;
}

/* Before any code, a model that says "Observation" is speaking of the previous step. */
static void observe(struct parser *parser, const char *at)
{
    if (!parser->observation && best_rank(parser) < RANK_INLINE)
        parser->observation = at;
}

static void start_line(struct parser *parser, const char *at)
{
    const char *text = skip_blanks(at);
    const char *bullet = text + strspn(text, "0123456789");
    if (*bullet && strchr(bullet > text ? ".)" : "-*+", *bullet) && bullet[1] == ' ')
        text = skip_blanks(bullet + 1);

    parser->line = at;
    parser->line_text = text;
    if (parser->line_end < at || at == parser->text)
        parser->line_end = strchrnul(at, '\n');
    if (markup_observation(at))
        observe(parser, at);
}

static bool starts_sentence(const struct parser *parser, const char *at)
{
    while (at > parser->line_text && (at[-1] == ' ' || at[-1] == '\t'))
        at--;
    return at == parser->line_text || strchr(".:!>*", at[-1]);
}

static bool is_quoted(const struct parser *parser, const char *at, const char *end)
{
    return at > parser->text && strchr("`'\"", at[-1]) && *end == at[-1];
}

static void keep_block(struct parser *parser, const char *opener, const struct block *block,
                       enum rank rank)
{
    if (!parser->observation) {
        block_add_source(&parser->code[rank], block, (size_t)(opener - parser->line));
        if (block->open && rank < parser->open_rank)
            parser->open_rank = rank;
    }
    if (block->observation)
        observe(parser, block->observation);
}

static const char *read_python(struct parser *parser, const char *at, const char *body,
                               enum rank rank)
{
    struct block block = block_scan(&parser->lexer, skip_blanks(body), *at);
    keep_block(parser, at, &block, rank);
    return block.resume;
}

/* Skips a block in another language. */
static const char *skip_foreign(const struct fence *outer)
{
    size_t depth = 1;
    bool first = false;
    bool opening_line = true;

    for (const char *at = outer->body;;) {
        struct fence fence;
        if (!*at ||
            (first && markup_reasoning_closer(at) && ends_line(markup_reasoning_closer(at))))
            return at;
        if (*at != outer->mark || !markup_fence(at, &fence)) {
            opening_line &= *at != '\n';
            first = *at == '\n' || (first && (*at == ' ' || *at == '\t'));
            at++;
            continue;
        }
        bool counts = fence.width >= outer->width;
        bool bare = ends_line(at + fence.width);
        if (counts && (bare || opening_line) && --depth == 0)
            return at + fence.width;
        if (counts && first && !bare &&
            (outer->language == LANGUAGE_MARKDOWN || outer->language == LANGUAGE_REASONING))
            depth++;
        else if (counts && first && fence.language == LANGUAGE_PYTHON)
            return at; /* The closer was forgotten. */
        at += fence.width;
        first = false;
    }
}

static const char *read_fence(struct parser *parser, const char *at, bool in_code_tag)
{
    struct fence fence;
    if (!markup_fence(at, &fence))
        return NULL;
    bool first = in_code_tag || at == parser->line_text;
    bool python = fence.language == LANGUAGE_PYTHON;
    bool opens = fence.alone ? fence.language != LANGUAGE_NONE || starts_sentence(parser, at)
                             : fence.language <= LANGUAGE_PYTHON && starts_sentence(parser, at);
    if (!first && !opens)
        return NULL;

    if (fence.language == LANGUAGE_OUTPUT ||
        (!python && strncmp(skip_space(fence.body), "Observation:", 12) == 0))
        observe(parser, at);
    if (python || (in_code_tag && fence.language == LANGUAGE_NONE))
        return read_python(parser, at, fence.body, RANK_LABELLED);
    if (fence.language == LANGUAGE_NONE)
        return read_python(parser, at, fence.body, RANK_UNLABELLED);
    const char *end = skip_foreign(&fence);
    if (fence.language != LANGUAGE_REASONING)
        return end;
    bool closed = end - fence.body >= FENCE_MIN && end[-1] == fence.mark;
    return take_reasoning(parser, at, fence.body, closed ? end - FENCE_MIN : end, end);
}

static const char *next_code_closer(struct parser *parser, const char *at)
{
    if (parser->code_closer < at) {
        while (*at && !markup_closing_tag(at, "code"))
            at++;
        parser->code_closer = at;
    }
    return parser->code_closer;
}

/* A span that opens and closes on one line is most often a mention, as in HTML. */
static const char *read_code_span(struct parser *parser, const char *at, const char *body)
{
    size_t len = (size_t)(parser->code_closer - body);
    const char *after = markup_closing_tag(parser->code_closer, "code");
    bool first = at == parser->line_text;

    if ((!memchr(body, '(', len) && !memchr(body, '=', len)) || (!first && !ends_line(after)))
        return after;
    struct block block = block_scan(&parser->lexer, skip_blanks(body), '<');
    bool prose_follows = !ends_line(block.resume) && *skip_blanks(block.resume) != '<' &&
                         !markup_observation(block.resume);
    if (!prose_follows)
        keep_block(parser, at, &block, first ? RANK_LABELLED : RANK_INLINE);
    return block.resume;
}

static const char *read_code_tag(struct parser *parser, const char *at)
{
    const char *body = markup_opening_tag(at, "code");
    if (!body || is_quoted(parser, at, body))
        return NULL;

    struct fence fence;
    const char *inner = skip_space(body);
    if (markup_fence(inner, &fence)) {
        const char *newline = memrchr(body, '\n', (size_t)(inner - body));
        parser->line = newline ? newline + 1 : inner;
        return read_fence(parser, inner, true);
    }
    const char *closer = next_code_closer(parser, body);
    if (closer < parser->line_end)
        return read_code_span(parser, at, body);
    bool opens = ends_line(body) ? *closer || starts_sentence(parser, at)
                                 : starts_sentence(parser, at) && (*closer || *body != ' ');
    return opens ? read_python(parser, at, body, RANK_LABELLED) : NULL;
}

/* Whether a quote opens shortly before the tag and closes shortly after it, as in drafted code.
 * Reasoning is too loose to be read as Python. */
static bool in_short_string(const struct parser *parser, const char *at, const char *end)
{
    const char *open = at;
    while (open > parser->text && at - open < SHORT_STRING && !strchr("'\"\n", open[-1]))
        open--;
    if (open - parser->text < 2 || !strchr("'\"", open[-1]) || !strchr(" (=[,rfb", open[-2]))
        return false;
    const char *close = end;
    while (*close && close - end < SHORT_STRING && *close != '\n' && *close != open[-1])
        close++;
    return *close == open[-1] && strchr(" \n),].", close[1]);
}

static const char *next_reasoning_closer(struct parser *parser, const char *at)
{
    if (parser->reasoning_closer < at) {
        for (; *at; at++) {
            const char *end = markup_reasoning_closer(at);
            if (end && !is_quoted(parser, at, end) && !in_short_string(parser, at, end))
                break;
        }
        parser->reasoning_closer = at;
    }
    return parser->reasoning_closer;
}

/* The closer of the section that opens at `at`. Sections of other names may stand inside it. */
static const char *matching_closer(struct parser *parser, const char *at, const char *body)
{
    size_t name_len = strcspn(at + 1, " >]");
    const char *closer = next_reasoning_closer(parser, body);
    const char *searched = body;
    size_t depth = 0;

    while (*closer && strncasecmp(closer + 2, at + 1, name_len) != 0) {
        for (; searched < closer; searched++)
            depth += markup_reasoning_opener(searched) != NULL;
        if (depth-- == 0)
            break; /* It closes nothing else, so the model changed the spelling. */
        closer = next_reasoning_closer(parser, closer + 1);
    }
    return closer;
}

static const char *read_reasoning(struct parser *parser, const char *at)
{
    const char *body = markup_reasoning_opener(at);
    if (!body || is_quoted(parser, at, body))
        return NULL;
    bool stands_out = at == parser->line_text || ends_line(body);
    bool mention = *body == ' ' && !starts_sentence(parser, at);
    if (!stands_out && (mention || !*next_reasoning_closer(parser, body)))
        return NULL;

    const char *closer = matching_closer(parser, at, body);
    return take_reasoning(parser, at, body, closer,
                          *closer ? markup_reasoning_closer(closer) : closer);
}

static const char *read_lone_closer(struct parser *parser, const char *at)
{
    const char *end = markup_reasoning_closer(at);
    if (!end || is_quoted(parser, at, end))
        return NULL;
    /* A model may close its section, reason on, and close it again before the real reply. */
    if (parser->reasoned && !(at == parser->line_text && ends_line(end) && *skip_space(end)))
        return NULL;
    if (!starts_sentence(parser, at) && at[-1] == ' ' && !ends_line(end))
        return NULL;

    take_all_as_reasoning(parser, at);
    return parser->copied = end;
}

static const char *read_section(struct parser *parser, const char *at, const struct token *opener)
{
    const char *resume, *end = channel_section_end(opener, &resume);

    return take_reasoning(parser, at, opener->end, end, resume);
}

static const char *read_token(struct parser *parser, const char *at)
{
    struct token token;

    if (!channel_token(at, &token) || is_quoted(parser, at, token.end))
        return NULL;
    if (at > parser->line_text && at[-1] == ' ' && *token.end && strchr(" ,.", *token.end))
        return token.end; /* A mention. */
    bool is_header = token.kind <= TOKEN_CALL && !token.closers;
    if (is_header && !parser->reasoned)
        take_all_as_reasoning(parser, at);
    if (token.kind == TOKEN_REASONING)
        return read_section(parser, at, &token);
    say_until(parser, at);
    if (token.kind == TOKEN_CALL) {
        char name[CALL_NAME_SIZE];
        call_name_read(token.recipient, name);
        buf_printf(&parser->reply->words, "\nto=functions.%s ", name);
    }
    return parser->copied = token.kind == TOKEN_TURN_END ? strchr(at, '\0') : token.end;
}

/* Marks in the strings of a call or of a structured reply do not count. */
static const char *read_object(struct parser *parser, const char *at)
{
    scoped_buf struct buf object = {0};
    const char *end = at;

    if (at < parser->no_object_until || *skip_space(at + 1) != '"')
        return NULL;
    if (literal_read(&end, false, &object))
        return end;
    parser->no_object_until = end;
    return NULL;
}

static const char *read_mark(struct parser *parser, const char *at)
{
    const char *next = *at == '\n' ? at + 1 : read_token(parser, at);

    if (next)
        return next;
    if (*at == '{')
        return read_object(parser, at);
    if (*at == '`' || *at == '~')
        return read_fence(parser, at, false);
    if (*at != '<' && *at != '[')
        return NULL;

    next = read_reasoning(parser, at);
    if (!next)
        next = read_lone_closer(parser, at);
    if (!next)
        next = read_code_tag(parser, at);
    if (!next)
        next = markup_closing_tag(at, "code");
    return next ? next : markup_opening_tag(at, "end_code");
}

/* A reply that is nothing but a call of final_answer, perhaps in backticks, is code. */
static void read_bare_call(struct reply *reply)
{
    const char *start = buf_str(&reply->said);
    const char *end = start + reply->said.len;
    if (end - start > 2 && *start == '`' && end[-1] == '`') {
        start++;
        end--;
    }
    if (strncmp(start, "final_answer(", 13) == 0 && end[-1] == ')')
        buf_add(&reply->code, start, (size_t)(end - start));
}

/* `whole` is the reply, if nothing was left out of it. */
static void finish_words(struct reply *reply, const char *whole, size_t len)
{
    scoped_buf struct buf words = reply->words;

    reply->words = (struct buf){0};
    add_trimmed(&reply->words, buf_str(&words), buf_str(&words) + words.len);
    if (whole && reply->words.len) {
        buf_truncate(&reply->words, 0);
        buf_add(&reply->words, whole, len);
    }
}

void reply_parse(const char *text, size_t len, bool cut_short, struct reply *reply)
{
    scoped_buf struct buf clean = {0};
    normalise(&clean, text, len);
    const char *at = buf_str(&clean);
    struct parser parser = {
        .text = at,
        .reply = reply,
        .open_rank = RANK_COUNT,
        .line_end = at,
        .copied = at,
        .code_closer = at,
        .reasoning_closer = at,
        .no_object_until = at,
    };
    struct token preamble;

    if (channel_preamble(skip_space(at), &preamble))
        at = read_section(&parser, at, &preamble);
    start_line(&parser, at);
    while (*at) {
        const char *next = read_mark(&parser, at);
        if (next)
            start_line(&parser, next);
        at = next ? next : at + (*at == '`' || *at == '~' ? run_length(at) : 1);
    }
    say_until(&parser, at);
    finish_words(reply, parser.copied == parser.text ? text : NULL, len);

    /* The blocks of a reply are one program, and half of one is never run. */
    enum rank best = best_rank(&parser);
    if (best < RANK_COUNT && !(cut_short && parser.open_rank <= best))
        buf_add(&reply->code, parser.code[best].data, parser.code[best].len);
    else if (best == RANK_COUNT && !cut_short)
        read_bare_call(reply);
    if (reply->said.len == 0)
        buf_puts(&reply->said, "(no reply)");
    for (enum rank rank = RANK_LABELLED; rank < RANK_COUNT; rank++)
        buf_free(&parser.code[rank]);
}

void reply_render_code(struct buf *out, const char *code, size_t len)
{
    scoped_buf struct buf clean = {0};
    scoped_buf struct buf fence = {0};

    normalise(&clean, code, len);
    buf_puts(&fence, "```");
    for (size_t at = 0, run = 0; at < clean.len; at++) {
        run = clean.data[at] == '`' ? run + 1 : 0;
        if (run == fence.len)
            buf_putc(&fence, '`');
    }
    bool ended = clean.len && clean.data[clean.len - 1] == '\n';
    buf_printf(out, "%spython\n%s%s%s", fence.data, buf_str(&clean), ended ? "" : "\n", fence.data);
}

void reply_free(struct reply *reply)
{
    buf_free(&reply->code);
    buf_free(&reply->said);
    buf_free(&reply->reasoning);
    buf_free(&reply->words);
}
