/* What a provider implements: one API's wire format. It does no I/O. Private to this folder. */
#pragma once

#include "base/endpoint.h"
#include "base/sse.h"

#define MODEL_MAX_TEXT_MIB 8

struct model {
    char *name;
    char *id; /* The provider's name for it; NULL if the server is left to choose. */
    const struct provider *provider;
    struct endpoint endpoint;
    struct buf parameters; /* An object: the request's members but for the model and messages. */
    int revision;          /* Counts the changes that rejections have made to `parameters`. */
    bool renamed_limit;
    int64_t timeout_ms;
    int64_t max_retries;
};

enum fault {
    FAULT_NONE,
    FAULT_TRANSIENT,
    FAULT_PERMANENT,
    FAULT_OVERFLOW,
};

/* Text that arrives as JSON strings, which may be cut inside a character. */
struct joined_text {
    struct buf text;
    char held[7]; /* The escape of a high surrogate that awaits its other half, or "". */
};

/* What one response has said so far. */
struct answer {
    struct joined_text text, reasoning;
    const char *finish_reason; /* NULL until the provider has said that the text is whole. */
    bool started;              /* There is a reply, even if an empty one. */
    bool refused;
    bool ended; /* Nothing more will follow. */
    int64_t input_tokens, output_tokens;
    enum fault fault;
    struct buf words; /* About the fault. May hold secrets. */
    char *rejected;   /* The parameter that the fault is about, if it can be done without. */
};

struct provider {
    const char *name;
    const char *default_base_url;
    const char *path; /* Under the base URL. */
    void (*authorize)(struct endpoint *endpoint, const char *key);
    /* Fills `parameters` from the operator's checked configuration. */
    void (*configure)(struct model *model, struct json config);
    void (*write_request)(const struct model *model, struct json messages, struct buf *body);
    void (*read_event)(const struct model *model, const struct sse_event *event,
                       struct answer *answer);
    /* Reads a response that is not a stream. Leaves the answer finished or at fault. */
    void (*read_body)(const struct model *model, int status, const struct buf *body,
                      struct answer *answer);
    /* Drops or renames a rejected parameter. Can succeed only a bounded number of times. */
    bool (*adapt)(struct model *model, const char *rejected);
};

extern const struct provider openai_provider;

/* Appends a JSON string's content; nothing for other types. */
void joined_add(struct joined_text *joined, struct json string);
/* Ends the text, and makes it valid UTF-8. */
void joined_finish(struct joined_text *joined);

/* Like json_parse(), but lets strings hold any bytes: a server may cut a character in two. */
bool answer_parse(const char *text, size_t len, struct json *out);
/* Records a fault in our own words, unless there is one already. */
void answer_fail(struct answer *answer, enum fault fault, const char *words);
/* Leaves the answer ready for another response. */
void answer_reset(struct answer *answer);
