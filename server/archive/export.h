/* Writing a run that has ended, with its earlier turns and its blobs, as the file that
 * docs/reference/runs/export.md describes. export_reader.h reads one. */
#pragma once

#include "storage/blobs.h"

#define EXPORT_FORMAT "reprise-export"
/* 2 has earlier turns. A run without any is written as 1, which every Reprise reads. */
#define EXPORT_VERSION 2

struct db;
struct run_export;

struct run_export *export_new(struct blobs *blobs, const char *run);
/* Appends the file's next piece, in a store_read() job. Returns whether another follows; or -1.
 * The first read fails with `not_found` or `run_not_finished`, any with `journal_damaged`, and a
 * later one with `blob_damaged`, or `not_found` if the run has been deleted. */
int export_read(struct db *db, void *export, struct buf *piece, struct error *err);
void export_free(void *export);
