/* Files to and from the server, in bounded memory. */
#pragma once

#include "cli/client/client.h"
#include "storage/blobs.h"

/* Uploads a file, in parts if it is large; it must then be a regular one. */
int upload_file(struct client *client, const char *path, struct blob *blob, struct error *err);
/* GETs `url_path` into the file `path`, which appears whole or not at all. With NULL or "-" it goes
 * to standard output. */
int download_file(struct client *client, const char *url_path, const char *path, struct error *err);

/* Opens a file to read, or standard input for "-". Returns a descriptor for the caller to close. */
int open_input(const char *path, struct error *err);
/* Imports the export at `path`, and leaves the run in `run`. */
int import_file(struct client *client, const char *path, struct response *run, struct error *err);
