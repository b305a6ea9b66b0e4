/* Sends finished runs' spans to an OTLP/HTTP collector, as far as it takes them. On the loop. */
#pragma once

#include "base/json/json.h"

struct event_base;
struct http_client;
struct store;
struct traces;

/* `config` is the configuration's "otlp" object, or absent, and then the standard variables
 * decide. `models` is from models_describe(), and is borrowed to the end. */
struct traces *traces_new(struct event_base *base, struct http_client *client, struct json config,
                          const struct json *models, struct error *err);
/* The same, after a reload. */
void traces_set_models(struct traces *traces, const struct json *models);
/* Call before the store closes. */
void traces_free(struct traces *traces);

/* The run's end has been stored. Does nothing if there is no collector. */
void traces_add(struct traces *traces, struct store *store, const char *project, const char *run);
/* Runs the loop until all is sent, an attempt fails, or two seconds have passed. */
void traces_flush(struct traces *traces);
