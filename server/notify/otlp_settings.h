/* Where traces go and how: the configuration's "otlp", and OpenTelemetry's standard variables. */
#pragma once

#include "base/io/endpoint.h"

enum otlp_protocol {
    OTLP_UNCHOSEN = -1,
    OTLP_PROTOBUF,
    OTLP_JSON,
};

struct sampler {
    bool follows_caller; /* If there is one. */
    double ratio;        /* Of the other traces. */
};

struct otlp_settings {
    struct endpoint endpoint; /* With no `url` if tracing is off. */
    int protocol;             /* An `enum otlp_protocol`. */
    const char *authority;    /* NULL for the system's. */
    int64_t timeout_ms;
    struct sampler sampler;
    struct buf resource; /* An object of strings. */
};

/* Fills zeroed `settings`. `config` may be absent. Free them whatever the outcome. */
int otlp_settings_read(struct otlp_settings *settings, struct json config, struct error *err);
void otlp_settings_free(struct otlp_settings *settings);
