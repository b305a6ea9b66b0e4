/*
 * A chat request's claim on its run. OpenAI's SDKs send a request again by themselves, with no
 * idempotency key, and a second run would repeat the writes of the first. So a request takes over
 * the run of an equal one whose reply was never delivered. See docs/reference/api/clients.md.
 */
#pragma once

#include "api/api.h"
#include "server/runner/runner.h"

struct chat_claim;

/* Gets either an error, or a claim to be ended by one of the three functions below. */
typedef void chat_claimed(void *arg, struct chat_claim *claim, const char *run,
                          const struct error *err);

/* Makes the run that `order` asks for, or finds it. `identity` covers the API key, the project and
 * the order, which is copied. `done` runs once, perhaps before this returns. */
void chat_claim_start(struct api *api, const struct run_request *order, const char *identity,
                      bool is_retry, chat_claimed *done, void *arg);

/* Just before the request, which is held, gets the run's outcome. */
void chat_claim_answer(struct chat_claim *claim, struct request *request);
/* The server cannot answer, and the run goes on. */
void chat_claim_release(struct chat_claim *claim);
/* The request has lost its connection. If its client has left, cancels the run, unless another
 * request waits for it. */
void chat_claim_hang_up(struct chat_claim *claim, const struct request *request);

/* Whether one of the project's has yet to store how it ended. */
bool chat_claims_remain(const struct api *api, const char *project);
