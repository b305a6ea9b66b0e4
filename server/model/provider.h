/* What a provider implements: one API's wire format. It does no I/O. Private to this folder. */
#pragma once

#include "base/io/endpoint.h"
#include "base/io/http_client.h"
#include "base/io/sse.h"
#include "server/model/gate.h"

#define MODEL_MAX_TEXT_MIB 8
#define PART_LABEL_SIZE 256

/* Dollars for a million tokens. */
struct price {
    bool known;
    double input, cached_input, cache_write, cache_write_long, output;
};

/* Where a provider or a model departs from its API. presets.c says which has which. */
enum quirk {
    /* Call ids have only letters, digits, "_" and "-", and none comes twice. */
    QUIRK_PLAIN_IDS = 1 << 0,
    /* Call ids are 9 letters or digits, and a user's message may not follow a tool's. */
    QUIRK_STRICT_TURNS = 1 << 1,
    /* Past calls must have a signature. */
    QUIRK_SIGNED_CALLS = 1 << 2,
    /* Thinking is refused once anything before it has changed. */
    QUIRK_BOUND_THINKING = 1 << 3,
    /* Those of image_limits.h. */
    QUIRK_IMAGE_LIMITS = 1 << 4,
    /* With both, chat completions carry "cache_control": the model caches nothing without it, and
     * the provider passes it on. */
    QUIRK_CACHE_NEEDS_MARKS = 1 << 5,
    QUIRK_CACHE_ON_REQUEST = 1 << 6,
};

/* Unless "api" is set, chat completions give way to the Responses API when the provider says so. */
enum api_trial {
    API_SETTLED,
    API_UNTRIED,
    API_ON_TRIAL,
};

struct model {
    char *name;
    char *id; /* The provider's name for it; NULL if the server is left to choose. */
    bool needs_id;
    struct buf config;           /* As the operator wrote it. */
    const struct preset *preset; /* The configuration's "provider". */
    const struct provider *provider;
    unsigned quirks;
    struct endpoint endpoint;
    struct aws_signer aws;       /* Zero unless requests are signed. */
    struct google_token *google; /* Or NULL. */
    enum api_trial api_trial;
    char *other_url; /* Of the API that is not in use, unless that was settled at the start. */
    bool
        offered_no_reasoning; /* The provider said that chat completions work with reasoning off. */
    bool limit_is_ours;       /* The operator did not set "max_tokens", so it may be lowered. */
    struct buf parameters;    /* An object: the request's members but for the model and messages. */
    int revision;             /* Counts the changes that rejections have made to the model. */
    bool renamed_limit;
    int64_t timeout_ms;
    int64_t max_retries;
    double outage_wait_seconds;
    int64_t context_tokens; /* 0 if unknown. */
    bool native_tools;
    bool refuses_schemas; /* Learnt from a rejection. */
    struct price price;
    struct gate gate;
    char *fallback_name;
    struct model *fallback;
    struct model *alias_of; /* For a default that --model chose: they share that one's gate. */
};

/* The members of model_start()'s request. What is not to be sent is absent. */
struct prompt {
    struct json messages, tools, reply_schema, stop;
    /* What rejections have changed for this call. */
    bool without_echoes, without_thinking;
    int64_t max_tokens; /* 0 for the model's. */
};

enum fault {
    FAULT_NONE,
    FAULT_TRANSIENT,
    FAULT_PERMANENT,
    FAULT_OVERFLOW,
    FAULT_REFUSAL,    /* By the model, or by a filter. */
    FAULT_BAD_SAMPLE, /* What the model wrote this time was of no use to its own server. */
};

/* What an error says of the request, where that can be changed. */
enum complaint {
    COMPLAINT_NONE,
    COMPLAINT_OTHER_API,
    COMPLAINT_STALE_ECHO,
    COMPLAINT_MISSING_THINKING,
    COMPLAINT_REPLY_LIMIT,
    COMPLAINT_STRICT_TURNS,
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
    struct joined_text text, reasoning, refusal;
    const char *finish_reason; /* NULL until the provider has said that the text is whole. */
    bool promises_more;        /* It has also said that the turn goes on, or ends in a call. */
    bool started;              /* There is a reply, even if an empty one. */
    bool in_thought;           /* The text that is arriving is reasoning. */
    /* Why a reply is of no use, and the provider's word for that. It is read to its end all the
     * same, for its usage. */
    enum fault verdict;
    char ending[64];
    bool ended; /* Nothing more will follow. */
    struct part *parts;
    size_t part_count, part_bytes;
    bool echoes_reasoning;
    const char *details_key; /* The member of a chat message that held the thinking parts. */
    int64_t input_tokens, output_tokens;       /* -1 until the provider says. */
    int64_t cached_tokens, cache_write_tokens; /* Of the input tokens. */
    int64_t long_write_tokens; /* Of those written: for the longer-lived cache; or -1. */
    enum fault fault;
    enum complaint complaint;
    int64_t wait_ms;  /* That the error's body asks for, or 0. */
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
    /* Writes the members of a finished answer's echo, and returns whether it needs one. */
    bool (*write_echo)(const struct answer *answer, struct buf *echo);
};

extern const struct provider anthropic_provider, openai_provider, responses_provider;

/* Whether `value` is a string other than "". */
bool json_has_text(struct json value);

/* Appends a JSON string's content; nothing for other types. */
void joined_add(struct joined_text *joined, struct json string);
void joined_clear(struct joined_text *joined);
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
/* Reads OpenAI's details of the input tokens. */
void answer_read_cache(struct json details, struct answer *answer);
/* If `words` is a string other than "", the reply is a refusal, and they explain it. */
void answer_add_refusal(struct answer *answer, struct json words);
/* Turns the verdict, if there is one, into the fault. */
void answer_judge(struct answer *answer);
/* Records that the response is not what was `expected`, such as "a message". */
void answer_fail_unread(struct answer *answer, const struct model *model, const char *expected,
                        const struct buf *body);
/* Ends all texts, and writes the calls as `struct model_reply` has them. */
void answer_finish(struct answer *answer, struct buf *calls);
/* Records a fault in our own words, unless there is one already. */
void answer_fail(struct answer *answer, enum fault fault, const char *words);
/* Leaves the answer ready for another response. */
void answer_reset(struct answer *answer);
