/* Language models, by the names that the operator gave them. All on the event loop. */
#pragma once

#include "base/json/json.h"
#include "server/policy/model_reply.h"

struct event_base;
struct http_client;
struct model_call;
struct models;

/* One of `reply` and `err` is NULL. The codes are `model_error`, `model_unavailable` (retries ran
 * out), `model_refused`, `context_overflow` and `unknown_model`; the message holds the provider's
 * own words, and never a key. The call is freed when this returns. */
typedef void model_done(void *arg, const struct model_reply *reply, const struct error *err);

/* `config` is the configuration's "models" object, or absent. `model_flag` is --model, or NULL.
 * Without a "default" model there, one is made from the flag and the environment if they name
 * one. Having no model at all is no error. */
struct models *models_new(struct event_base *base, struct http_client *client, struct json config,
                          const char *model_flag, struct error *err);
bool models_are_busy(const struct models *models);
/* Every call must be done or cancelled. */
void models_free(struct models *models);
/* {NAME: {"provider", "model", "outage_wait_seconds", "native_tools", "priced", "context_tokens"},
 * …}, with no secret. The last three cover its fallbacks too. `context_tokens` is null if unknown.
 */
struct json models_describe(const struct models *models);

/*
 * Asks for the next reply. Waits its project's turn, retries what can be retried, and falls back.
 * `done` runs once, and never before this returns. `project` is borrowed, and may be NULL.
 * `request` is copied, and has these members:
 *   run           The run's id, for log lines. Optional.
 *   messages      The conversation, which any provider may have written.
 *   tools         [{"name", "description", "parameters"}], offered for native calls. Optional.
 *   reply_schema  A JSON Schema for the reply's text. Optional, and not every model obeys it.
 *   stop          Stop sequences. Optional, and not every API has them.
 *   fallback      With false, no other model is asked. Optional.
 * A message has:
 *   role          "system", "user", "assistant" or "tool". A user's may follow a tool's.
 *   content       A string, which may be empty.
 *   images        Data URLs in base64. Optional, for a user.
 *   tool_calls, echo   As in the reply. Optional, for an assistant.
 *   tool_call_id  For a tool. Every call needs its result, before any other message.
 */
struct model_call *model_start(struct models *models, const char *project, const char *name,
                               struct json request, model_done *done, void *arg);
/* Passes the reply's text to `fn` as it arrives, with model_start()'s `arg`, in whole characters
 * and without keys. A NULL `text` withdraws all so far: another attempt or an error follows. The
 * reply has the last word. `fn` must not cancel the call. */
void model_watch_text(struct model_call *call, void (*fn)(void *arg, const char *text, size_t len));
/* What all the call's attempts have cost so far. May be called from `done`. */
struct model_spending model_spent(const struct model_call *call);
/* No callback follows. Not to be called from `done`. */
void model_cancel(struct model_call *call);
