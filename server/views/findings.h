/* Findings as the API shows them: {"id", "run", "step", "author", "created_at", "text"}. */
#pragma once

#include "server/views/view.h"

/* Call in a store_write() job. Takes `run`, `author` and a `body` of {"text", "step"}. */
view_function findings_add;
/* A page, newest first. `run` and `search` narrow it. */
view_function view_findings;
