/* What the Docker engine and the configuration give to sandboxes. Fixed once inspected. */
#pragma once

#include "server/sandbox/docker/api.h"

#define INSTANCE_LABEL "reprise.instance"

struct daemon {
    struct docker_engine engine;
    char *base_image;
    char *oci_runtime; /* NULL is the engine's default. */
    char instance[17]; /* The value of INSTANCE_LABEL on this server's containers. */
    bool limits_memory;
    bool limits_processes;
    bool counts_cpu;
    bool has_ipv6;
    bool is_gvisor;
    struct buf seccomp; /* The security option that holds the profile. */
};

/* `config` is the "sandbox" object. Removes the containers that `instance` left. Blocks. Call
 * daemon_free() even if this fails. */
int daemon_inspect(struct daemon *daemon, struct json config, const char *instance,
                   struct error *err);
void daemon_free(struct daemon *daemon);
/* These block, accept a container that has ended, and log a failure. Removing one kills it. */
void daemon_kill(const struct daemon *daemon, const char *container);
void daemon_remove(const struct daemon *daemon, const char *container);
