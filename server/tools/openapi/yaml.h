/* YAML as JSON. No I/O. */
#pragma once

#include "base/json/json.h"

/* What anchors and aliases may copy, in all. */
#define YAML_MAX_COPIED ((size_t)16 << 20)

/* Writes the one document in `text` to an empty `out`. Plain scalars are read as YAML 1.2 does, so
 * `no` and `2024-01-01` are strings; merge keys are followed. An error names the line. */
int yaml_to_json(struct buf *out, const char *text, size_t len, struct error *err);
