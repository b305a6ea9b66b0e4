#include "server/agent/channel.h"

#include "base/json/fields.h"
#include "base/mem.h"

#include <ctype.h>
#include <string.h>

#define MAX_HEADER 200

static const struct section {
    const char *opener;
    const char *closers[3];
} sections[] = {
    {"<|channel>", {"<channel|>"}},                   /* Gemma */
    {"<unused94>", {"<unused95>"}},                   /* MedGemma */
    {"◁think▷", {"◁/think▷"}},                        /* Kimi */
    {"<|START_THINKING|>", {"<|END_THINKING|>"}},     /* Command */
    {"<|begin_of_thought|>", {"<|end_of_thought|>"}}, /* OpenThinker */
    {"<|inner_prefix|>", {"<|inner_suffix|>"}},       /* Apertus */
    {"<|think|>", {"<|/think|>", "<|end|>"}},         /* Solar */
    {"<|thinking|>", {"<|/thinking|>"}},
    {"<details type=\"reasoning\"", {"</details>"}}, /* Open WebUI */
};

static const struct section preambles[] = {
    {"analysis", {"assistantfinal", "assistantcommentary "}},     /* gpt-oss, less its tokens */
    {"Here is my thought process:", {"Here is my response:"}},    /* Granite */
    {"Here are my reasoning steps:", {"[BEGIN FINAL RESPONSE]"}}, /* Apriel */
    {"Thinking...", {"...done thinking."}},                       /* Ollama */
};

static const struct {
    const char *text;
    enum token_kind kind;
} tokens[] = {
    {"<channel|>", TOKEN_ANSWER},
    {"<unused95>", TOKEN_ANSWER},
    {"◁/think▷", TOKEN_ANSWER},
    {"<|/think|>", TOKEN_ANSWER},
    {"<|/thinking|>", TOKEN_ANSWER},
    {"<|END_THINKING|>", TOKEN_ANSWER},
    {"<|end_of_thought|>", TOKEN_ANSWER},
    {"<|inner_suffix|>", TOKEN_ANSWER},
    {"[BEGIN FINAL RESPONSE]", TOKEN_ANSWER},
    {"assistantfinal", TOKEN_ANSWER},
    {"assistantcommentary ", TOKEN_ANSWER},
    {"<|end|>", TOKEN_FILLER},
    {"<|call|>", TOKEN_FILLER},
    {"<|content|>", TOKEN_FILLER},
    {"<|begin|>assistant", TOKEN_FILLER},
    {"<|start|>assistant", TOKEN_FILLER},
    {"<|begin_of_solution|>", TOKEN_FILLER},
    {"<|end_of_solution|>", TOKEN_FILLER},
    {"<|START_RESPONSE|>", TOKEN_FILLER},
    {"<|END_RESPONSE|>", TOKEN_FILLER},
    {"<|begin_of_box|>", TOKEN_FILLER},
    {"<|end_of_box|>", TOKEN_FILLER},
    {"[END FINAL RESPONSE]", TOKEN_FILLER},
    {"<|start|>", TOKEN_TURN_END},
    {"<|return|>", TOKEN_TURN_END},
    {"<|im_end|>", TOKEN_TURN_END},
    {"<|eot_id|>", TOKEN_TURN_END},
    {"<|eom_id|>", TOKEN_TURN_END},
    {"<|endoftext|>", TOKEN_TURN_END},
    {"<|observation|>", TOKEN_TURN_END},
    {"<|user|>", TOKEN_TURN_END},
    {"<|END_OF_TURN_TOKEN|>", TOKEN_TURN_END},
    {"<｜end▁of▁sentence｜>", TOKEN_TURN_END},
    {"<end_of_turn>", TOKEN_TURN_END},
    {"<turn|>", TOKEN_TURN_END},
    {"<eos>", TOKEN_TURN_END},
};

static const char *after(const char *at, const char *text)
{
    return *at == *text && strncmp(at, text, strlen(text)) == 0 ? at + strlen(text) : NULL;
}

static const char *find(const char *start, const char *end, const char *text)
{
    const char *found = memmem(start, (size_t)(end - start), text, strlen(text));
    return found ? found + strlen(text) : NULL;
}

/* The header of a message in gpt-oss's format, whose recipient may stand on either side:
 * <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|> */
static bool read_header(const char *at, struct token *token)
{
    if (!after(at, "<|channel|>") && !after(at, "<|start|>assistant") &&
        !after(at, "to=functions."))
        return false;
    const char *limit = at + strnlen(at, MAX_HEADER);
    limit = memchr(at, '\n', (size_t)(limit - at)) ?: limit;
    const char *end = find(at, limit, "<|message|>");
    const char *channel = find(at, end ?: limit, "<|channel|>");
    if (!channel)
        return false;
    const char *recipient = find(at, end ?: limit, "to=");
    const char *function = recipient ? after(recipient, "functions.") : NULL;
    if (!end && recipient)
        end = memchr(recipient, '{', (size_t)(limit - recipient)) ?: limit;
    if (!end)
        end = after(channel, "final") ?: channel;

    /* Only the final channel is meant for the user. A built-in tool is part of the reasoning. */
    *token = (struct token){TOKEN_REASONING, end, function ?: recipient};
    if (function || (recipient && !after(channel, "analysis")))
        token->kind = TOKEN_CALL;
    else if (after(channel, "final"))
        token->kind = TOKEN_ANSWER;
    return true;
}

bool channel_token(const char *at, struct token *token)
{
    const char *end;

    if (*at != '<' && *at != '[' && *at != 'a' && *at != 't' && *at != *"◁")
        return false;
    if (read_header(at, token))
        return true;
    for (size_t i = 0; i < countof(sections); i++) {
        if ((end = after(at, sections[i].opener))) {
            *token = (struct token){TOKEN_REASONING, end, .closers = sections[i].closers};
            return true;
        }
    }
    for (size_t i = 0; i < countof(tokens); i++) {
        if ((end = after(at, tokens[i].text))) {
            *token = (struct token){tokens[i].kind, end};
            return true;
        }
    }
    return false;
}

bool channel_preamble(const char *text, struct token *token)
{
    for (size_t i = 0; i < countof(preambles); i++) {
        const char *end = after(text, preambles[i].opener), *resume;
        if (!end)
            continue;
        *token = (struct token){TOKEN_REASONING, end, .closers = preambles[i].closers};
        /* Words that are glued together were never prose. */
        return isupper((unsigned char)*end) || *channel_section_end(token, &resume);
    }
    return false;
}

const char *channel_section_end(const struct token *opener, const char **resume)
{
    const char *const *closers = opener->closers ?: FIELDS("<|end|>", "<|call|>", "<|return|>");
    const char *at = opener->end;
    struct token header;

    for (; *at && (opener->closers || !read_header(at, &header)); at++) {
        for (const char *const *closer = closers; *closer; closer++) {
            *resume = after(at, *closer);
            bool quoted = *resume && strchr("`'\"", at[-1]) && **resume == at[-1];
            if (*resume && !quoted)
                return at;
        }
    }
    return *resume = at;
}
