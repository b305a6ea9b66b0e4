/* UTF-8 text. */
#pragma once

#include "base/buf.h"

#include <stdbool.h>
#include <stdint.h>

#define UNICODE_REPLACEMENT 0xFFFD
#define UTF8_REPLACEMENT "\xEF\xBF\xBD"

/* Decodes one character of `len` > 0 bytes. Returns its length, or 0 if it is not valid UTF-8. */
size_t utf8_decode(const char *text, size_t len, uint32_t *character);
/* Writes up to four bytes, and returns their end. */
char *utf8_write(char *to, uint32_t character);
void utf8_encode(struct buf *out, uint32_t character);
bool utf8_valid(const char *text, size_t len);

/* Appends at most about `limit` bytes: a longer text keeps its head and tail, around a line that
 * says how many bytes were left out. Never cuts inside a character. */
void text_shorten(struct buf *out, const char *text, size_t len, size_t limit);

/* Whether a character can hide or reorder text: controls other than tab and newline,
 * bidirectional marks, zero-width and tag characters. */
bool text_is_invisible(uint32_t character);

/* Appends text that is safe on a terminal: invisible characters and bad bytes become escapes. */
void text_visible(struct buf *out, const char *text, size_t len);

/* Appends a space and `word`, quoted for a POSIX shell if it needs to be. */
void add_shell_word(struct buf *out, const char *word);

/* Puts `text` in its composed form, NFC, which is how people and models type. */
void text_compose(struct buf *text);

/* Appends `text` as the search index takes it, and its queries: in NFKC, with each character of a
 * script that has no spaces between words made a word of its own. */
void text_add_searchable(struct buf *out, const char *text, size_t len);

/* Whether `text` equals one of `choices`, which end with NULL. */
bool text_is_among(const char *text, const char *const *choices);
