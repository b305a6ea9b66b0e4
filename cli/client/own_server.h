/*
 * A temporary server, as a child of the command that needs one. It stops when the command ends,
 * however that happens. Commands take turns at a data directory by locking DIR/temporary.url,
 * which holds the address of the server whose turn it is.
 */
#pragma once

#include "base/error.h"

#include <stdbool.h>

/* Set in its environment, which is how `serve` knows that it is one. */
#define OWN_SERVER_VARIABLE "REPRISE_TEMPORARY_SERVER"

struct own_server;

/* `config` and `model` may be NULL. Fails with `data_borrowed` while another command has its turn,
 * and otherwise with the server's own words. */
struct own_server *own_server_start(const char *data_directory, const char *config,
                                    const char *model, bool paused, struct error *err);
const char *own_server_url(const struct own_server *server);
/* Waits for it to end, and shows its log unless it ended well. Accepts NULL. */
void own_server_stop(struct own_server *server);

/* After `data_borrowed`: the other command's server, or NULL while it is starting or stopping.
 * The caller frees it. */
char *own_server_of_another(const char *data_directory);
