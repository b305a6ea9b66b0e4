/* Addresses and credentials at the large clouds: the `locate` functions of presets.h. Credentials
 * come from the configuration or the environment, and never from a metadata service. */
#pragma once

#include "server/model/presets.h"

int azure_locate(struct model *model, struct json config, const char *path, struct address *address,
                 struct error *err);
int bedrock_locate(struct model *model, struct json config, const char *path,
                   struct address *address, struct error *err);
int vertex_locate(struct model *model, struct json config, const char *path,
                  struct address *address, struct error *err);

/* Whether the URL's path ends so, but for slashes. */
bool url_ends_with(const char *url, const char *end);
