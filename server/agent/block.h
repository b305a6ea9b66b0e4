/*
 * One block of Python in a reply: where it ends, given that marks inside strings and comments do
 * not count, and its source. Private to this folder; text is as markup.h describes it.
 */
#pragma once

#include "base/buf.h"

#include <stdbool.h>

/* Remembers searches for a closing quote that failed, so that none is made twice. Starts zeroed,
 * and serves one text, read from left to right. */
struct lexer {
    const char *unterminated_until[2][2]; /* By whether the quote is double, and triple. */
};

struct block {
    const char *start;
    const char *end;
    const char *resume;      /* Where prose goes on. */
    const char *observation; /* An invented observation that stood in for the closer, or NULL. */
    bool open;               /* The reply may have ended inside it. */
};

/* `mark` is the opening fence's character, or '<' for a tag. */
struct block block_scan(struct lexer *lexer, const char *start, char mark);
/* Appends the code on a new line, less its indentation and any `>>>` prompts. `margin` is the
 * number of bytes before the opener on its line. */
void block_add_source(struct buf *out, const struct block *block, size_t margin);
