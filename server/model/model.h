/* Language models, by the names that the operator gave them. All on the event loop. */
#pragma once

#include "base/json.h"

struct event_base;
struct http_client;
struct model_call;
struct models;

/* Borrowed until the callback returns. */
struct model_reply {
    struct buf text;
    struct buf reasoning;      /* What the provider sent apart from the text. */
    const char *finish_reason; /* "stop", "length", "content_filter" or "other". */
    int64_t input_tokens;      /* -1 where the provider did not say. */
    int64_t output_tokens;
    int attempts;
    /* Native calls: an array of {"id", "name", "arguments"}, or empty. Ids are present and
     * distinct. `arguments` is a string with the text that the model wrote, which may be anything.
     */
    struct buf tool_calls;
    /* JSON that the provider needs back with this message, such as signed thinking; or empty. */
    struct buf echo;
    int64_t cached_tokens; /* Of the input tokens. */
    double cost_usd;       /* Counts only if the model is priced. */
    const char *model;     /* The configured name of the model that answered. */
};

/* One of `reply` and `err` is NULL. The codes are `model_error`, `model_unavailable` (retries ran
 * out), `context_overflow` and `unknown_model`; the message holds the provider's own words, and
 * never a key. The call is freed when this returns. */
typedef void model_done(void *arg, const struct model_reply *reply, const struct error *err);

/* `config` is the configuration's "models" object, or absent. `model_flag` is --model, or NULL.
 * Without a "default" model there, one is made from the flag and the environment if they name
 * one. Having no model at all is no error. */
struct models *models_new(struct event_base *base, struct http_client *client, struct json config,
                          const char *model_flag, struct error *err);
/* Every call must be done or cancelled. */
void models_free(struct models *models);
/* {NAME: {"provider", "model", "native_tools", "priced", "context_tokens"}, …}, with no secret.
 * `priced` covers its fallbacks too. `context_tokens` is null if unknown. */
struct json models_describe(const struct models *models);

/* Asks for the next reply to `messages`, an array of {"role", "content"} with text content, which
 * is copied. Retries what can be retried. `done` runs once, and never before this returns. */
struct model_call *model_start(struct models *models, const char *name, struct json messages,
                               model_done *done, void *arg);
/* No callback follows. Not to be called from `done`. */
void model_cancel(struct model_call *call);
