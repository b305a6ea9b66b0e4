/* The configured models. Private to this folder. */
#pragma once

#include "base/map.h"
#include "server/model/model.h"
#include "server/model/provider.h"

struct models {
    struct event_base *base;
    struct http_client *client;
    struct model **all;
    size_t count;
    struct map by_name;
    struct buf description;
    size_t calls;
};

/* NULL, with `unknown_model`, if there is none of that name. */
struct model *models_find(const struct models *models, const char *name, struct error *err);
