/* Writing a run that has ended, with its blobs, as the file that docs/export.md describes. All on
 * the event loop. export_reader.h reads one. */
#pragma once

#include "storage/blob_stream.h"

#define EXPORT_FORMAT "reprise-export"
#define EXPORT_VERSION 1

struct exporter;
struct store;

struct exporter *exporter_new(struct store *store, struct blobs *blobs, const char *project,
                              const char *run);
/* Gives the file's next piece, under the rules of storage/blob_stream.h. The first read fails with
 * `not_found`, `run_not_finished` or `journal_damaged`, and a later one with `blob_damaged`. */
void exporter_read(struct exporter *exporter, blob_piece *done, void *arg);
void exporter_free(struct exporter *exporter);
