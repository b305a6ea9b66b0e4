/* Reading and checking an export, in pieces of any size. It blocks, so it is not for the loop. */
#pragma once

#include "server/archive/verify.h"

struct export_reader;

/* With `blobs`, the file's blobs become drafts there. With NULL they are only checked. */
struct export_reader *export_reader_new(const struct blobs *blobs);
/* Discards the drafts that were not published. */
void export_reader_free(struct export_reader *reader);
/* Told of each turn as its seals pass, the file's own run last. The record lasts until it returns,
 * and the data of its events as long as the reader. */
typedef void turn_visitor(void *arg, const struct record *record, const struct verification *found);
void export_reader_on_turn(struct export_reader *reader, turn_visitor *visit, void *arg);

/* These fail with `invalid_export`, `export_too_new` or `too_large`, naming the line, or if a draft
 * cannot be written. Only export_reader_findings() may follow a failure. */
int export_reader_feed(struct export_reader *reader, const char *bytes, size_t len,
                       struct error *err);
int export_reader_end(struct export_reader *reader, struct error *err);

/* What has been read, and what was wrong with it. The first seal is the run's origin's. */
const struct verification *export_reader_findings(const struct export_reader *reader);
/* Once the whole file has passed. */
const struct record *export_reader_record(const struct export_reader *reader);
int export_reader_publish(struct export_reader *reader, struct error *err);
