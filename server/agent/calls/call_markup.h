/* Tags and tokens around a tool call, and arguments that are written as XML. Private to this
 * folder. Text ends with a NUL. */
#pragma once

#include "base/json/json.h"

#define CALL_NAME_SIZE 160

/* An XML tag, or a control token such as <|tool_call_begin|> or [TOOL_CALLS]. */
struct tag {
    char name[CALL_NAME_SIZE];  /* Less its bars and any namespace. */
    char label[CALL_NAME_SIZE]; /* The X of <name=X> or of <name name="X">; or "". */
    const char *attributes, *end;
    bool closing, empty; /* </name> and <name/> */
    bool is_token;
};

bool tag_read(const char *at, struct tag *tag);
/* Whether its name is one of the NULL-terminated `names`, in any case. */
bool tag_is(const struct tag *tag, const char *const *names);
/* Whether it opens, or closes, what can only be a tool call. */
bool tag_opens_call(const struct tag *tag);
bool tag_closes_call(const struct tag *tag);

/* Copies the name at `at`, less a prefix such as "functions.". Gives its end; `at` if there is
 * none. */
const char *call_name_read(const char *at, char name[CALL_NAME_SIZE]);

/* Writes the object of arguments whose elements start at `at`, typed by the tool's `schema`. Gives
 * their end, or NULL if one is damaged. */
const char *call_markup_read(const char *at, struct json schema, struct buf *out);
/* The same for the element named after a tool that `tag` opens, whose arguments may also be its
 * attributes or, if it has only one, its text. */
const char *call_markup_read_element(const struct tag *tag, struct json schema, struct buf *out);
