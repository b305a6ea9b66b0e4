/* Forms: reading what was sent, turning it into JSON, and writing fields. A field is named as in
 * the API, and shows what was typed in it if its form is being shown again. */
#pragma once

#include "web/page.h"

/* Reads application/x-www-form-urlencoded, with CRLF as LF. A name may be repeated. */
int form_parse(struct query *fields, const char *text, size_t len, struct error *err);

/* "" if it was not sent. */
const char *form_value(const struct page *page, const char *name);
bool form_has(const struct page *page, const char *name, const char *value);
bool form_blank(const struct page *page, const char *name);

/* These add the field to `out` as a member of the same name, unless it is blank. */
void form_put_text(const struct page *page, struct buf *out, const char *name);
/* What is no number goes as a string, for the runner to refuse in its own words. */
void form_put_number(const struct page *page, struct buf *out, const char *name);
int form_put_json(const struct page *page, struct buf *out, const char *name, struct error *err);

/* Every form that posts has this. */
void form_token(struct html *out, const struct page *page);
/* For a form that makes a run, so that sending it twice makes one. */
void form_once(struct html *out);

/* Goes with a textarea that starts as `text`, so that form_edited() can tell whether it changed. */
void form_original(struct html *out, const char *name, struct json text);
bool form_edited(const struct page *page, const char *name);

struct field {
    const char *name;
    const char *label;
    const char *hint;    /* May be NULL. */
    struct json initial; /* May be absent. */
    int rows;            /* Of a textarea, at least. */
    bool code;
    bool fresh; /* Ignore what was typed, which was meant for something else. */
};

void field_line(struct page *page, struct field field);
void field_area(struct page *page, struct field field);
/* `choices` has a value and then its label for each, and ends with NULL. */
void field_select(struct page *page, struct field field, const char *const *choices);
/* Only the options, for a form that is laid out otherwise. `chosen` may be NULL. */
void field_options(struct html *out, const char *const *choices, const char *chosen);
