/*
 * Stored agents as the API shows them: {"name", "version", "author", "created_at", "agent"}.
 * A query's `run` is the agent's name, or NAME@VERSION.
 */
#pragma once

#include "server/views/view.h"

view_function view_agent;
/* A page, by name. */
view_function view_agents;
/* Gives the definition that the `body` stands for, if the `catalog` allows it. */
view_function stored_agent_check;
/* Call these two in a store_write() job. Both give the agent. Putting takes a checked definition as
 * its `body`. */
view_function stored_agent_put;
view_function stored_agent_delete;
