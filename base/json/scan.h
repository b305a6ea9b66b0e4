/* A flat walk over validated JSON, in linear time however deep it nests. */
#pragma once

#include "base/json/json.h"

/* Steps to the next string, number or literal at any depth, members' names included, starting from
 * an absent `*token`. */
bool json_next_scalar(struct json value, struct json *token);
/* What follows the string whose opening quote is at `at`, in text that ends at `end`. */
const char *json_string_end(const char *at, const char *end);
