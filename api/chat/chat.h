/* The routes of OpenAI's chat protocol, in which a model is a stored agent. */
#pragma once

#include "server/http/router.h"

route_handler chat_complete, chat_models, chat_model;
route_error_extra chat_error_extra;

struct chat_options {
    bool stream, include_usage;
};

/* Writes the request for a run that a chat request stands for. */
int chat_translate(struct json chat, struct chat_options *options, struct buf *run,
                   struct error *err);
