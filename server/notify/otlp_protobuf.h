/* OTLP's binary encoding, for the fields that spans.c writes. */
#pragma once

#include "base/json/json.h"

/* Appends an ExportTraceServiceRequest, given in OTLP's JSON encoding. */
void otlp_protobuf_write(struct buf *out, struct json request);
