/* The whole server, wired together: store, models, tools, sandboxes, runner and listener. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

struct service;

/* NULL stands for the default. */
struct service_options {
    const char *config_path;
    const char *data_directory;
    const char *listen;     /* HOST:PORT or [IPV6]:PORT. Port 0 picks a free one. */
    const char *advertised; /* The URL at which other servers reach this one. */
    const char *model;      /* --model. */
    bool paused;            /* Start no run. */
    bool restored;          /* The data directory is a copy, which may lack later writes. */
    bool sweeps_all;        /* Move stray files to the trash, however many they are. */
    bool temporary;         /* Serve one command: in plain text, and with no draining, retention or
                               schedules. */
};

/* Checks the configuration, binds the address, takes the data directory, checks the sandbox and
 * takes up unfinished runs. The options must outlive it. Call from the main thread. It sets up the
 * process for serving: umask, descriptor limit and signals. So a client that wants a server of its
 * own runs one as a child. */
struct service *service_open(const struct service_options *options, struct error *err);
/* "http://HOST:PORT" or "https://…", with the port that was bound. */
const char *service_url(const struct service *service);
/* A one-time link that signs a browser in as the administrator. The caller frees it. */
char *service_sign_in_link(struct service *service);
/* Serves until SIGTERM or SIGINT, then drains, hands over, lets writes settle and sends the last
 * replies. A further signal ends the draining, and after that the process. SIGHUP reloads the
 * configuration. Returns true if it ended because the server was deposed, and is to be reopened. */
bool service_run(struct service *service);
/* Closes it, and opens another on the same socket, waiting for the database if it must. If a signal
 * ends that wait, gives NULL with no `code` in `err`. */
struct service *service_reopen(struct service *service, struct error *err);
void service_close(struct service *service);
