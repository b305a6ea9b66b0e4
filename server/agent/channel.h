/*
 * The control tokens of chat templates, which reach a reply's text when a server does not parse
 * them. Private to this library; text is as markup.h describes it.
 */
#pragma once

#include <stdbool.h>

enum token_kind {
    TOKEN_REASONING, /* Opens a section of it. */
    TOKEN_ANSWER,    /* Ends one, whose opener may have been in the prompt. */
    TOKEN_CALL,      /* Likewise, and a call's arguments follow. */
    TOKEN_FILLER,    /* Says nothing. */
    TOKEN_TURN_END,  /* What follows it is made up. */
};

struct token {
    enum token_kind kind;
    const char *end;
    const char *recipient;      /* Of a call: where its name starts. */
    const char *const *closers; /* Of a section; NULL if the next header closes it. */
};

bool channel_token(const char *at, struct token *token);
/* An opener in plain words, which counts only as the start of a reply. */
bool channel_preamble(const char *text, struct token *token);
/* Where the section that `opener` opens ends, which may be the text's end. Sets `*resume` to where
 * the text goes on. */
const char *channel_section_end(const struct token *opener, const char **resume);
