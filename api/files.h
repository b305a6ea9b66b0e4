/* Uploading files, whole or in parts. The handlers' context is the `struct api`. */
#pragma once

#include "api/api.h"

route_handler files_create;
route_handler uploads_create;
route_handler uploads_show;
route_handler uploads_add;
route_handler uploads_delete;

/* Discards the open uploads. Call after the listener has gone, and before the blobs close. */
void uploads_free(struct api *api);
void uploads_drop_project(struct api *api, const char *project);
