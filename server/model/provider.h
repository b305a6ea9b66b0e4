/* What a provider implements: one API's wire format. It does no I/O. Private to this folder. */
#pragma once

#include "base/io/endpoint.h"
#include "base/io/sse.h"
#include "server/model/gate.h"

#define MODEL_MAX_TEXT_MIB 8
#define PART_LABEL_SIZE 256

/* Dollars for a million tokens. */
struct price {
    bool known;
    double input, cached_input, cache_write, output;
};

struct model {
    char *name;
    char *id; /* The provider's name for it; NULL if the server is left to choose. */
    bool needs_id;
    const char *preset; /* The configuration's "provider". */
    const struct provider *provider;
    struct endpoint endpoint;
    struct buf parameters; /* An object: the request's members but for the model and messages. */
    int revision;          /* Counts the changes that rejections have made to `parameters`. */
    bool renamed_limit;
    int64_t timeout_ms;
    int64_t max_retries;
    double outage_wait_seconds;
    int64_t context_tokens; /* 0 if unknown. */
    bool native_tools;
    bool signs_calls;     /* It refuses past calls that have no signature. */
    bool refuses_schemas; /* Learnt from a rejection. */
    struct price price;
    struct gate gate;
    char *fallback_name;
    struct model *fallback;
    struct model *alias_of; /* For a default that --model chose: they share that one's gate. */
};

/* The members of model_start()'s request. What is not to be sent is absent. */
struct prompt {
    struct json messages, tools, reply_schema;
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

enum part_kind {
    PART_CALL,
    PART_THINKING,
    PART_TEXT,
};

/* A piece of a reply that is put together from many events. */
struct part {
    enum part_kind kind;
    int64_t index;           /* The provider's, or -1. */
    struct buf id, name;     /* The id of thinking is its signature. */
    size_t text_bytes;       /* A text block's share of the answer's text. */
    struct joined_text text; /* A call's arguments, or the thinking. */
    struct buf extra;        /* JSON for the echo. */
};

/* What one response has said so far. */
struct answer {
    struct joined_text text, reasoning;
    const char *finish_reason; /* NULL until the provider has said that the text is whole. */
    bool started;              /* There is a reply, even if an empty one. */
    bool refused;
    bool ended; /* Nothing more will follow. */
    struct part *parts;
    size_t part_count, part_bytes;
    bool echoes_reasoning;
    int64_t input_tokens, output_tokens;       /* -1 until the provider says. */
    int64_t cached_tokens, cache_write_tokens; /* Of the input tokens. */
    enum fault fault;
    struct buf words; /* About the fault. May hold secrets. */
    char *rejected;   /* The parameter that the fault is about, if it can be done without. */
    /* What else the provider's words blame. The request may not have had it. */
    bool blames_tools, blames_schemas, blames_this_schema;
};

struct provider {
    const char *name;
    const char *path; /* Under the base URL. */
    /* Fills `parameters` from the operator's checked configuration. */
    void (*configure)(struct model *model, struct json config);
    void (*write_request)(const struct model *model, const struct prompt *prompt, struct buf *body);
    void (*read_event)(const struct model *model, const struct sse_event *event,
                       struct answer *answer);
    /* Reads a response that is not a stream. Leaves the answer finished or at fault. */
    void (*read_body)(const struct model *model, int status, const struct buf *body,
                      struct answer *answer);
    /* Writes nothing if the finished answer needs no echo. */
    void (*write_echo)(const struct model *model, const struct answer *answer, struct buf *echo);
    /* Drops or renames a rejected parameter. Can succeed only a bounded number of times. */
    bool (*adapt)(struct model *model, const char *rejected);
};

extern const struct provider anthropic_provider, openai_provider;

/* Whether `value` is a string other than "". */
bool json_has_text(struct json value);

/* Appends a JSON string's content; nothing for other types. */
void joined_add(struct joined_text *joined, struct json string);
/* Ends the text, and makes it valid UTF-8. */
void joined_finish(struct joined_text *joined);

/* Like json_parse(), but lets strings hold any bytes: a server may cut a character in two. */
bool answer_parse(const char *text, size_t len, struct json *out);
/* NULL, with a fault, if there are too many. Earlier parts may move. */
struct part *answer_add_part(struct answer *answer, enum part_kind kind, int64_t index);
/* The bytes of all that the model wrote. */
size_t answer_size(const struct answer *answer);
/* Sets `*count` if that member of `usage` is a plausible number of tokens. */
void answer_read_count(struct json usage, const char *key, int64_t *count);
/* Ends all texts, and writes the calls as `struct model_reply` has them. */
void answer_finish(struct answer *answer, struct buf *calls);
/* Records a fault in our own words, unless there is one already. */
void answer_fail(struct answer *answer, enum fault fault, const char *words);
/* Leaves the answer ready for another response. */
void answer_reset(struct answer *answer);
