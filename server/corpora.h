/* The folders that the operator offers as inputs. */
#pragma once

#include "base/json/json.h"

struct blobs;

/* Takes the folders of the configuration's "corpora", which may be absent, into the blob store, and
 * writes them as the runner's catalog has them. Blocks, so call it before serving. */
int corpora_load(const struct blobs *blobs, struct json config, struct buf *out, struct error *err);
