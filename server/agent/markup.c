#include "server/agent/markup.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
/* Bounds how far one mark can make us look ahead. */
#define MAX_ATTRIBUTES 200

static const char *const reasoning_tags[] = {
    "think",
    "thinking",
    "reasoning",
    "reason",
    "thoughts",
    "thought",
    "reflection",
    "scratchpad",
    "seed:think",
    "analysis",
    "mm:think",
    "thought_process",
    "thinking_process",
    "inner_monologue",
    "longcat_think",
    "think_never_used_51bce0c785ca2f68081bfa7d91973934",
    NULL,
};

const char *skip_blanks(const char *at)
{
    while (*at == ' ' || *at == '\t')
        at++;
    return at;
}

const char *skip_space(const char *at)
{
    while (*at == ' ' || *at == '\t' || *at == '\n')
        at++;
    return at;
}

bool ends_line(const char *at)
{
    at = skip_blanks(at);
    return *at == '\n' || *at == '\0';
}

size_t run_length(const char *at)
{
    size_t len = 1;
    while (at[len] == at[0])
        len++;
    return len;
}

/* The end of whichever of `words` stands at `at` as a whole word, in any case; or NULL. */
static const char *match_word(const char *at, const char *const *words)
{
    for (; *words; words++) {
        size_t len = strlen(*words);
        if (strncasecmp(at, *words, len) == 0 && !isalnum((unsigned char)at[len]) && at[len] != '_')
            return at + len;
    }
    return NULL;
}

/* What follows a Python label: the line's end after attributes, or else the start of code. */
static const char *skip_attributes(const char *label_end)
{
    const char *at = skip_blanks(label_end);
    size_t len = 0;
    while (len < MAX_ATTRIBUTES && at[len] && at[len] != '\n' && at[len] != '`')
        len++;
    if (len == 0 || !ends_line(at + len))
        return at;

    const char *key_end =
        match_word(at, WORDS("title", "file", "filename", "name", "id", "linenums", "hl_lines",
                             "lines", "exec", "showLineNumbers"));
    bool keyed = key_end && (*key_end == '=' || (*key_end == ' ' && key_end[1] != '='));
    bool one_word = ends_line(at + strcspn(at, " (=\n"));
    return strchr("{[:,}", *at) || keyed || one_word ? at + len : at;
}

static const char *python_label(const char *at)
{
    at += *at == '{';
    at += *at == '.';
    const char *end =
        match_word(at, WORDS("python-repl", "python-console", "python", "python3", "py", "py3",
                             "pycon", "ipython", "ipython3", "tool_code"));
    if (end && end[-1] == '3' && *end == '.')
        end += strspn(end, ".0123456789");
    return end;
}

/* Whether the text after a fence is the start of a statement, and so no label. */
static bool starts_statement(const char *at)
{
    if (match_word(at,
                   WORDS("import", "from", "def", "class", "for", "while", "if", "with", "try")))
        return true;
    while (isalnum((unsigned char)*at) || *at == '_' || *at == '.')
        at++;
    return *at == '(' || *skip_blanks(at) == '=';
}

bool markup_fence(const char *at, struct fence *fence)
{
    if ((*at != '`' && *at != '~') || run_length(at) < FENCE_MIN)
        return false;
    *fence = (struct fence){.mark = *at, .width = run_length(at)};
    const char *label = skip_blanks(at + fence->width);
    const char *python_end = python_label(label);

    fence->body = label;
    if (python_end) {
        fence->language = LANGUAGE_PYTHON;
        fence->body = skip_attributes(python_end);
    } else if (!ends_line(label) && !starts_statement(label)) {
        fence->language = LANGUAGE_OTHER;
        if (match_word(label, WORDS("output", "stdout", "observation", "result", "tool_output",
                                    "tool_outputs")))
            fence->language = LANGUAGE_OUTPUT;
        else if (match_word(label, WORDS("markdown", "md")))
            fence->language = LANGUAGE_MARKDOWN;
        else if (match_word(label, WORDS("think", "thinking", "thought", "thoughts", "reasoning")))
            fence->language = LANGUAGE_REASONING;
        while (isalnum((unsigned char)*fence->body) ||
               (*fence->body && strchr("_+#-", *fence->body)))
            fence->body++;
    }
    fence->alone = ends_line(fence->body);
    return true;
}

static const char *opening_tag(const char *at, const char *const *names)
{
    const char *end = *at == '<' ? match_word(at + 1, names) : NULL;
    if (!end || *end != ' ')
        return end && *end == '>' ? end + 1 : NULL;

    bool has_value = false;
    for (size_t i = 0; i < MAX_ATTRIBUTES && end[i] && end[i] != '\n' && end[i] != '<'; i++) {
        has_value |= end[i] == '=';
        if (end[i] == '>')
            return has_value || i == 1 ? end + i + 1 : NULL;
    }
    return NULL;
}

static const char *closing_tag(const char *at, const char *const *names)
{
    const char *end = at[0] == '<' && at[1] == '/' ? match_word(skip_blanks(at + 2), names) : NULL;
    if (!end)
        return NULL;
    end = skip_blanks(end);
    return *end == '>' ? end + 1 : NULL;
}

const char *markup_opening_tag(const char *at, const char *name)
{
    return opening_tag(at, WORDS(name));
}

const char *markup_closing_tag(const char *at, const char *name)
{
    return closing_tag(at, WORDS(name));
}

const char *markup_reasoning_opener(const char *at)
{
    return strncmp(at, "[THINK]", 7) == 0 ? at + 7 : opening_tag(at, reasoning_tags);
}

const char *markup_reasoning_closer(const char *at)
{
    return strncmp(at, "[/THINK]", 8) == 0 ? at + 8 : closing_tag(at, reasoning_tags);
}

/* The end of a heading that is one of `words`, with any number, emphasis and colon; or NULL. */
static const char *heading(const char *line, const char *const *words)
{
    const char *end = match_word(line + strspn(line, " \t#*_>[-"), words);
    if (!end)
        return NULL;
    end += strspn(end, " 0123456789#");
    if (*end == '(') {
        for (size_t i = 0; i < MAX_ATTRIBUTES && *end && *end != ')' && *end != '\n'; i++)
            end++;
        end += *end == ')';
    }
    end += strspn(end, " *_]");
    if (*end == ':')
        return end + 1 + strspn(end + 1, "*_");
    return ends_line(end) ? end : NULL;
}

const char *markup_observation(const char *line)
{
    const char *end =
        opening_tag(skip_blanks(line), WORDS("observation", "output", "result", "tool_response",
                                             "tool_result", "tool_output", "function_results"));
    if (!end)
        end = heading(line, WORDS("observation", "observations", "execution logs",
                                  "execution result", "execution output", "code output",
                                  "tool output", "tool result", "tool response", "tool_results",
                                  "last output from code snippet", "last value"));
    if (end)
        return end;

    /* These also introduce the next block of code. */
    end = heading(line, WORDS("output", "out", "result", "stdout", "stderr"));
    if (!end)
        return NULL;
    struct fence fence;
    const char *next = skip_space(end);
    bool code_follows = markup_opening_tag(next, "code") ||
                        (markup_fence(next, &fence) && fence.language == LANGUAGE_PYTHON);
    return code_follows ? NULL : end;
}
