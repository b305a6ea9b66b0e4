/*
 * Every event of the journal, and all that it holds. The enum, the writers, the checks, the fold's
 * dispatch and docs/reference/runs/journal.md follow from this table, which each includes with its
 * own macros:
 *
 *   EVENT(constant, name, format, scope, function in fold.c or NULL, when it is written, fields)
 *   FIELD(name, type, presence, meaning, further members of struct event_field)
 *
 * What an event adds to its step goes in step.c, by which one step is read without its run.
 * Fields are written in this order. A released event keeps its meaning, so a field that is added
 * to one is not REQUIRED. `format` is the one that brought the event, and a later field that older
 * versions must not ignore has its own: see format.h.
 * After a change, run `cmake --build build --target event_docs`.
 */
/* clang-format off */
#define STEP FIELD(step, NUMBER, REQUIRED, "the step's number")
#define CALL STEP FIELD(call, NUMBER, REQUIRED, "the call's number, which counts through the run")
#define TEXT(name) {#name, JSON_STRING, REQUIRED}
#define MEMBERS(...) .members = (const struct event_field[]){__VA_ARGS__, {0}}
#define FAILURE(presence, meaning, ...) \
    FIELD(error, ERROR, presence, meaning, MEMBERS(TEXT(code), TEXT(message), ##__VA_ARGS__))
#define EFFECT(presence)                                                                    \
    FIELD(effect_id, STRING, presence, "the write's id, and its idempotency key unless the code set one") \
    FIELD(family, STRING, OPTIONAL, "the write's, if it is another than the run's")
#define IDENTITY FIELD(identity, OBJECT, OPTIONAL, "digests by which the ledger finds the write")
#define OUTCOME(presence) FIELD(outcome, STRING, presence, "of a write", .choices = write_outcome_names)
#define MAIL                                                                                \
    FIELD(author, STRING, OPTIONAL, "the name of the key that sent it; absent for a callback") \
    FIELD(key, STRING, OPTIONAL, "a digest by which a repeat is known")                     \
    FIELD(request, STRING, OPTIONAL, "and one of what a repeat must say")                   \
    FIELD(recovering, BOOL, OPTIONAL, "it came after a crash, before the run had a slot")   \
    FIELD(taken_by, NUMBER, OPTIONAL, "in a fork or a replay, the copied step that has had it")
#define REPLY(presence)                                                                     \
    FIELD(model, STRING, OPTIONAL, "the model that answered")                               \
    FIELD(finish_reason, STRING, OPTIONAL, "why it stopped",                                \
          .choices = FIELDS("stop", "length", "content_filter", "unfinished", "other"))     \
    FIELD(usage, OBJECT, OPTIONAL, "tokens and cost")                                       \
    FIELD(ms, NUMBER, OPTIONAL, "how long the request took")                                \
    FIELD(attempts, NUMBER, OPTIONAL, "how often it was sent")                              \
    FIELD(text, STRING, presence, "the reply")                                              \
    FIELD(reasoning, STRING, OPTIONAL, "what the provider sent apart from the text")        \
    FIELD(tool_calls, ARRAY, OPTIONAL, "the model's native calls")                          \
    FIELD(echo, ANY, OPTIONAL, "what the provider needs back, such as signed thinking")

EVENT(EVENT_RUN_CREATED, "run.created", 1, OF_RUN, fold_created, "First. Pins all that the run depends on",
    FIELD(format, NUMBER, REQUIRED, "the [format](#formats) that it needs")
    FIELD(kind, STRING, REQUIRED, "how the run began; `child` is a sub-agent's run", .choices = run_kind_names)
    FIELD(family, STRING, REQUIRED, "the id of the family's first run")
    FIELD(author, STRING, REQUIRED, "the name of the key that asked")
    FIELD(subject, STRING, OPTIONAL, "the user that the whole family acts for")
    FIELD(traceparent, STRING, OPTIONAL, "the caller's trace")
    FIELD(replay, OBJECT, OPTIONAL, "the run that is replayed, and its last hash as `head`", MEMBERS(TEXT(of)))
    FIELD(fork, OBJECT, OPTIONAL, "likewise for a fork. [A retry](incidents.md#retrying-a-run) has `retry`, and the model's `turn` at that step", MEMBERS(TEXT(of), {"from_step", JSON_NUMBER, REQUIRED}))
    FIELD(follows, OBJECT, OPTIONAL, "likewise for a follow-up", MEMBERS(TEXT(of)))
    FIELD(earlier_turn, OBJECT, OPTIONAL, "likewise the run whose finished steps [come before this run's](#conversations)", MEMBERS(TEXT(of), TEXT(head)))
    FIELD(parent, OBJECT, OPTIONAL, "the call that a sub-agent answers, its `ancestors`, and the `writes` that bind it", MEMBERS(TEXT(run)))
    FIELD(trial, OBJECT, OPTIONAL, "in a [trial](../agents/eval.md#trials) and its sub-agents, the run whose calls answer it, and `from_step`", MEMBERS(TEXT(of)))
    FIELD(earlier_steps, NUMBER, OPTIONAL, "how many steps belong to earlier tasks")
    FIELD(salt, STRING, OPTIONAL, "gives a follow-up and its forks their own randomness")
    FIELD(settled_steps, NUMBER, OPTIONAL, "how many lead up to a turn that succeeded; if absent, `earlier_steps`")
    FIELD(in_fork, BOOL, OPTIONAL, "it goes on from a fork, or works for one, and so may reuse the family's writes")
    FIELD(interactive, BOOL, OPTIONAL, "whether the caller supplies the steps")
    FIELD(writes, STRING, OPTIONAL, "what becomes of a new write", .choices = FIELDS("ask", "live", "deny"))
    FIELD(priority, NUMBER, OPTIONAL, "in the [queue](queueing.md); 0 if absent")
    FIELD(start_at, NUMBER, OPTIONAL, "in Unix milliseconds")
    FIELD(concurrency_key, STRING, OPTIONAL, "that the run holds; a replay only passes it on to its forks")
    FIELD(metadata, OBJECT, REQUIRED, "the caller's own")
    FIELD(agent, OBJECT, REQUIRED, "its settings, with defaults filled in", MEMBERS({"policy", JSON_OBJECT, REQUIRED}))
    FIELD(runtime, OBJECT, OPTIONAL, "the Python and packages")
    FIELD(tools, ARRAY, REQUIRED, "the definitions of the granted tools; only outlines of those that are `deferred`", MEMBERS(TEXT(name)))
    FIELD(inputs, ARRAY, OPTIONAL, "files, each a `path`, `digest` and `size`. One that came with a follow-up has `step`, the first that sees it, and from there replaces any before it with that path")
    FIELD(corpora, ARRAY, OPTIONAL, "the corpora among the inputs")
    FIELD(task, STRING, OPTIONAL, "absent or null for a script")
    FIELD(prompt, OBJECT, OPTIONAL, "the model's first messages", MEMBERS(TEXT(system), TEXT(task)))
    FIELD(earlier_tools, ARRAY, OPTIONAL, "tools that only copied steps may find", MEMBERS(TEXT(name)))
    FIELD(earlier_secrets, ARRAY, OPTIONAL, "likewise the names of secrets")
    FIELD(script, ARRAY, OPTIONAL, "the code of each step", .items = JSON_STRING)
    FIELD(variables, OBJECT, REQUIRED, "set before the first step; empty with `earlier_turn`, since the first turn has them")
    FIELD(images, ARRAY, OPTIONAL, "data URLs that go with the first task; likewise")
    FIELD(webhook, OBJECT, OPTIONAL, "where the caller wants to be told"))
EVENT(EVENT_RUN_SEEDED, "run.seeded", 1, OF_RUN, fold_seeded,
    "Second. The API withholds its data, since the seed foretells what the code draws from `secrets`",
    FIELD(seed, STRING, REQUIRED, "of the code's randomness"))
EVENT(EVENT_RUN_DUE, "run.due", 1, OF_RUN, fold_due, "Its `start_at` has come, and it joins the queue")
EVENT(EVENT_RUN_STARTED, "run.started", 1, OF_RUN, fold_started, "Each time the run takes a slot",
    FIELD(recovery, BOOL, EXPECTED, "whether it follows a crash"))
EVENT(EVENT_RUN_SUSPENDED, "run.suspended", 1, OF_RUN, fold_suspended,
    "The run needs a slot again: the server is stopping, cannot commit or is short of resources, or a sub-agent has ended",
    FIELD(message, STRING, OPTIONAL, "why the run is queued"))
EVENT(EVENT_RUN_PARKED, "run.parked", 1, OF_RUN, fold_parked, "The run only waits for sub-agents",
    FIELD(wake_at, NUMBER, OPTIONAL, "when the first sleep or wait for a signal of its other threads ends")
    FIELD(busy, BOOL, OPTIONAL, "other threads may have work to do, so the step runs again if its sandbox is lost")
    FIELD(rerun_ms, NUMBER, OPTIONAL, "how long it took to get back here, which is not charged"))
EVENT(EVENT_RUN_MESSAGE, "run.message", 1, OF_RUN, fold_message,
    "Something is said to the model before the next step: by a fork, a follow-up, a resume or the caller. A later one replaces it",
    FIELD(text, STRING, REQUIRED, "what it says")
    FIELD(task, BOOL, EXPECTED, "whether that holds a follow-up's task")
    FIELD(messages, NUMBER, OPTIONAL, "how many of the run's `message.received` have now been passed on")
    FIELD(images, ARRAY, OPTIONAL, "data URLs")
    FIELD(variables, OBJECT, OPTIONAL, "a follow-up's, set before that step"))
EVENT(EVENT_RUN_PLANNED, "run.planned", 1, OF_RUN, fold_planned, "The model made a plan for the next step",
    STEP REPLY(REQUIRED)
    FIELD(told, STRING, EXPECTED, "the plan as the model is later shown it"))
EVENT(EVENT_RUN_COMPACTED, "run.compacted", 1, OF_RUN, fold_compacted, "The conversation was made smaller",
    FIELD(reason, STRING, EXPECTED, "why", .choices = FIELDS("near_limit", "overflow"))
    FIELD(shortened, NUMBER, EXPECTED, "the last step that the model is sent in part")
    FIELD(dropped, NUMBER, EXPECTED, "the last step that it is not sent at all"))
EVENT(EVENT_RUN_WAITING, "run.waiting", 1, OF_RUN, fold_waiting, "A person or the caller must decide, the model must come back, or the code only [sleeps or waits for signals](waiting.md)",
    STEP
    FIELD(id, STRING, EXPECTED, "what the decision must name")
    FIELD(reason, STRING, EXPECTED, "what it waits for",
          .choices = FIELDS("approval", "effect_in_doubt", "question", "call", "next_step", "outage", "credential", "sleep", "signal"))
    FIELD(message, STRING, EXPECTED, "the same in words")
    FIELD(call, NUMBER, OPTIONAL, "the call concerned")
    FIELD(credentials, ARRAY, OPTIONAL, "the names of those that the call lacks, or that were rejected", .items = JSON_STRING)
    FIELD(signals, ARRAY, OPTIONAL, "the names of those that would wake it", .items = JSON_STRING)
    FIELD(expires_at, NUMBER, OPTIONAL, "in Unix milliseconds")
    FIELD(retry_at, NUMBER, OPTIONAL, "in an outage, the earliest next try")
    FIELD(ms, NUMBER, OPTIONAL, "in an outage, what the failed try took, which counts toward no limit")
    FIELD(cause, STRING, OPTIONAL, "for a write or a rule, [why it waits](durability.md#deciding)")
    FIELD(decisions, ARRAY, OPTIONAL, "for a write, those that may be made", .items = JSON_STRING)
    FIELD(rules, ARRAY, OPTIONAL, "the names of the [rules](../tools/rules.md) that ask", .items = JSON_STRING)
    FIELD(differences, OBJECT, OPTIONAL, "between the call and `earlier`")
    FIELD(earlier, OBJECT, OPTIONAL, "the write that stands in its way: what was sent, when, under which key, and what came back"))
EVENT(EVENT_RUN_DECIDED, "run.decided", 1, OF_RUN, fold_decided, "A [decision](../api/http.md#decisions) came, the wait expired, or it was `resolved`: another run ended the doubt, the model is tried again, or the run wakes",
    FIELD(step, NUMBER, OPTIONAL, "the last step, if there is one")
    FIELD(author, STRING, OPTIONAL, "who decided")
    FIELD(id, STRING, EXPECTED, "that of `run.waiting`")
    FIELD(decision, STRING, EXPECTED, "what was decided",
          .choices = FIELDS("approve", "reject", "same", "happened", "did_not_happen", "retry", "fail", "resolved", "answer", "raise", "unknown", "run", "finish", "renew"))
    FIELD(expired, BOOL, OPTIONAL, "nobody decided in time")
    FIELD(comment, STRING, OPTIONAL, "for the model")
    FIELD(code, STRING, OPTIONAL, "edited code, or the next step's")
    FIELD(result, ANY, OPTIONAL, "of a write that happened")
    FIELD(answer, ANY, OPTIONAL, "to a question or a call, or the run's")
    FIELD(error, STRING, OPTIONAL, "what the caller's tool raised"))
EVENT(EVENT_RUN_STOPPING, "run.stopping", 1, OF_RUN, fold_stopping,
    "The run will fail or be cancelled, once a write in flight has settled",
    FIELD(status, STRING, REQUIRED, "how it will end", .choices = run_status_names + RUN_FAILED)
    FAILURE(REQUIRED, "why, and at which `step`")
    FIELD(author, STRING, OPTIONAL, "who cancelled it")
    FIELD(first_difference, OBJECT, OPTIONAL, "where a replay or a rebuild diverged"))
EVENT(EVENT_RUN_FINISHED, "run.finished", 1, OF_RUN, fold_finished, "Last",
    FIELD(status, STRING, REQUIRED, "how it ended", .choices = run_status_names + RUN_SUCCEEDED)
    FAILURE(OPTIONAL, "as in `run.stopping`")
    FIELD(author, STRING, OPTIONAL, "likewise")
    FIELD(first_difference, OBJECT, OPTIONAL, "likewise")
    FIELD(usage, OBJECT, OPTIONAL, "of the request for a best-effort answer")
    FIELD(answer, ANY, OPTIONAL, "the final answer")
    FIELD(work_cut_off, BOOL, OPTIONAL, "background work that could write had not ended")
    FIELD(verdict, STRING, OPTIONAL, "of a replay that came to its end", .choices = FIELDS("identical", "inconclusive"))
    FIELD(reason, STRING, OPTIONAL, "why that is inconclusive"))

EVENT(EVENT_SIGNAL_RECEIVED, "signal.received", 1, TO_RUN, fold_signal, "A [signal](waiting.md#signals) was sent to the run",
    MAIL
    FIELD(name, STRING, REQUIRED, "what the code waits for")
    FIELD(value, ANY, REQUIRED, "what it is given"))
EVENT(EVENT_MESSAGE_RECEIVED, "message.received", 1, TO_RUN, fold_mailed_message, "A [message](waiting.md#messages) was sent to the run",
    MAIL
    FIELD(interrupt, BOOL, OPTIONAL, "it ends a sleep or a wait for a signal")
    FIELD(text, STRING, REQUIRED, "for the model"))
EVENT(EVENT_CALLBACK_OPENED, "callback.opened", 1, OF_RUN, fold_callback, "From now on, a [callback URL](waiting.md#callback-urls) reaches the run",
    FIELD(digest, STRING, REQUIRED, "of the URL's token")
    FIELD(name, STRING, REQUIRED, "of the signal that it sends")
    FIELD(keep_equal, BOOL, OPTIONAL, "a post is no repeat just for having an earlier one's value"))
EVENT(EVENT_WAITS_INHERITED, "waits.inherited", 1, OF_RUN, fold_inherited, "A fork begins with [its source's waits](waiting.md#replays-forks-and-retries) from the steps that it does not keep",
    FIELD(waits, ARRAY, REQUIRED, "each call's `match`, and perhaps its `woken_by` and `until`", MEMBERS(TEXT(match))))

EVENT(EVENT_SANDBOX_DELAYED, "sandbox.delayed", 1, OF_SANDBOX, fold_sandbox_delayed,
    "A sandbox that the run needs [cannot start yet](../../operations/kubernetes.md#when-a-pod-cannot-start); again if the cause changes",
    STEP FIELD(message, STRING, REQUIRED, "the cause"))
EVENT(EVENT_SANDBOX_STARTED, "sandbox.started", 1, OF_SANDBOX, fold_sandbox_started,
    "For each sandbox, also one that a follow-up takes over",
    FIELD(backend, STRING, OPTIONAL, "the kind of sandbox")
    FIELD(python, STRING, OPTIONAL, "its version")
    FIELD(forked, BOOL, OPTIONAL, "whether it came from [a template](../../operations/sandbox.md#forking)")
    FIELD(limits, OBJECT, OPTIONAL, "how each is enforced"))
EVENT(EVENT_SANDBOX_LOST, "sandbox.lost", 1, OF_SANDBOX, fold_sandbox_lost,
    "Its [pod was lost](../../operations/kubernetes.md#when-a-pod-is-lost) or the server ran out of memory, and the run will resume in another",
    STEP FIELD(message, STRING, REQUIRED, "the cause"))
EVENT(EVENT_REBUILD_DIFFERED, "rebuild.differed", 1, OF_SANDBOX, NULL, "A step that was run again came out differently",
    STEP FIELD(difference, OBJECT, EXPECTED, "the `field`, as `recorded` and as `replayed`"))
EVENT(EVENT_RESUME_FAILED, "resume.failed", 1, OF_SANDBOX, NULL, "One [way to resume](resuming.md) failed, and the next is tried",
    STEP FIELD(message, STRING, REQUIRED, "the cause"))
EVENT(EVENT_RUN_RESUMED, "run.resumed", 1, OF_SANDBOX, fold_resumed, "A sandbox has been given the state of the steps before this one",
    STEP
    FIELD(way, STRING, REQUIRED, "[how](resuming.md)", .choices = FIELDS("kept", "restored", "rerun"))
    FIELD(checkpoint_step, NUMBER, OPTIONAL, "the step whose checkpoint was used")
    FIELD(steps_run, NUMBER, OPTIONAL, "how many were run again")
    FIELD(ms, NUMBER, EXPECTED, "how long it took, which is not charged to the run")
    FIELD(lost, ARRAY, OPTIONAL, "names and files that are gone", .items = JSON_STRING)
    FIELD(changed, ARRAY, OPTIONAL, "those that may have another value", .items = JSON_STRING)
    FIELD(notice, STRING, OPTIONAL, "what the model or the caller is told of them"))

EVENT(EVENT_MODEL_REPLIED, "model.replied", 1, OPENS_STEP, fold_replied, "The model wrote a step",
    STEP REPLY(OPTIONAL))
EVENT(EVENT_MODEL_DISCARDED, "model.discarded", 1, OF_RUN, fold_discarded,
    "Requests to the model cost something, and were refused, failed or cancelled",
    FIELD(usage, OBJECT, REQUIRED, "tokens and cost"))
EVENT(EVENT_STEP_PROPOSED, "step.proposed", 1, OPENS_STEP, NULL, "The code was read from a reply, or given",
    STEP
    FIELD(tool_calls, ARRAY, OPTIONAL, "the calls that the code stands for")
    FIELD(text, STRING, OPTIONAL, "what the model said beside native calls")
    FIELD(by, STRING, EXPECTED, "who wrote it", .choices = FIELDS("model", "caller"))
    FIELD(code, STRING, OPTIONAL, "absent if the reply had none")
    FIELD(said, STRING, OPTIONAL, "the turn as the model is later shown it")
    FIELD(echo, ANY, OPTIONAL, "in a retry, that of the reply whose code it runs again")
    FIELD(finish, OBJECT, OPTIONAL, "the decision that ends an interactive run, if this step only waits for its threads")
    FIELD(reasoning, STRING, OPTIONAL, "the thinking in the reply's text"))
EVENT(EVENT_STEP_REPAIRED, "step.repaired", 1, IN_STEP, fold_repaired, "The code [was changed](review.md#repairs)",
    STEP
    FIELD(by, STRING, EXPECTED, "who changed it", .choices = FIELDS("reprise", "model", "reviewer"))
    FIELD(note, STRING, OPTIONAL, "what was done")
    FIELD(author, STRING, OPTIONAL, "the name of the model or the reviewer")
    FIELD(code, STRING, OPTIONAL, "absent if the model gave none")
    REPLY(OPTIONAL))
EVENT(EVENT_STEP_PREVIEWED, "step.previewed", 1, IN_STEP, fold_previewed, "For each version of the code",
    STEP
    FIELD(preview, OBJECT, OPTIONAL, "what the code can be seen to use")
    FIELD(diff, STRING, OPTIONAL, "from the proposed code")
    FIELD(added, OBJECT, OPTIONAL, "what only the repaired code uses")
    FIELD(unavailable, STRING, OPTIONAL, "why there is no preview"))
EVENT(EVENT_STEP_STARTED, "step.started", 1, IN_STEP, fold_step_started, "Once, however often the step runs",
    STEP
    FIELD(code, STRING, REQUIRED, "as executed")
    FIELD(answer_checks, ARRAY, OPTIONAL, "the agent's")
    FIELD(waits, STRING, OPTIONAL, "after what it [waits for its threads](../agents/python.md#background-work); `error` includes `answer`",
          .choices = FIELDS("never", "answer", "error", "always"))
    FIELD(salt, STRING, OPTIONAL, "that of the run which first ran the step")
    FIELD(edition, NUMBER, OPTIONAL, "of what the code is given: 2 has [a notebook's habits](../agents/python.md#notebook-habits); absent is 1"))
EVENT(EVENT_STEP_CLOCK, "step.clock", 1, IN_STEP, fold_clock, "Before a call or the step's end, if the code has read the clock",
    STEP FIELD(readings, ANY, EXPECTED, "as the worker gave them"))
EVENT(EVENT_STEP_FINISHED, "step.finished", 1, IN_STEP, fold_step_finished, "The step ended, or will not be run",
    STEP
    FIELD(killed, BOOL, EXPECTED, "whether it lost its sandbox")
    FIELD(final, BOOL, EXPECTED, "whether it gave a final answer")
    FIELD(artifacts, ARRAY, OPTIONAL, "the files that it left, as `inputs`")
    FIELD(skipped_outputs, ARRAY, OPTIONAL, "those that were not kept")
    FIELD(stdout, STRING, REQUIRED, "what it printed")
    FIELD(stderr, STRING, REQUIRED, "likewise")
    FIELD(result, ANY, OPTIONAL, "its value")
    FIELD(result_text, STRING, OPTIONAL, "that value's `repr`")
    FIELD(call_results, ARRAY, OPTIONAL, "the text of each tool call's result", .items = JSON_STRING)
    FIELD(images, ARRAY, OPTIONAL, "data URLs for the model")
    FIELD(displays, ARRAY, OPTIONAL, "JSON texts for the caller of an E2B sandbox")
    FIELD(yielded, BOOL, OPTIONAL, "of a step that shares that caller's command with others: whether it left it running")
    FIELD(checkpoint, STRING, OPTIONAL, "the name of the checkpoint after it, which need not exist")
    FIELD(notice, STRING, OPTIONAL, "that of a `run.resumed` in the middle of it")
    FIELD(left_running, STRING, OPTIONAL, "what ran on after it", .choices = FIELDS("work", "daemons"))
    FIELD(work_cut_off, BOOL, OPTIONAL, "it waited for work that did not end within its limits")
    FAILURE(OPTIONAL, "why it failed", {"type", JSON_STRING, OPTIONAL}, {"traceback", JSON_STRING, OPTIONAL}))
EVENT(EVENT_STEP_OBSERVED, "step.observed", 1, AFTER_STEP, fold_observed,
    "The model is told of the step. Stored, so that an upgrade does not change it",
    STEP
    FIELD(answer_held, BOOL, OPTIONAL, "a message came before its final answer, so it does not count toward `max_steps`")
    FIELD(observation, STRING, REQUIRED, "what it is told")
    FIELD(results, ARRAY, OPTIONAL, "the same for each tool call"))

EVENT(EVENT_CALL_REQUESTED, "call.requested", 1, IN_STEP, fold_requested, "The code made a call",
    CALL
    FIELD(target, STRING, REQUIRED, "a tool's name, or a URL's origin")
    FIELD(effect, STRING, EXPECTED, "whether it changes anything", .choices = FIELDS("read", "write"))
    FIELD(match, STRING, REQUIRED, "a digest of target and arguments, by which a rebuild finds it")
    FIELD(occurrence, NUMBER, EXPECTED, "which of the step's calls with that digest it is")
    FIELD(thread, NUMBER, OPTIONAL, "the step that began the thread which made it, unless that is the main one")
    FIELD(lane, STRING, OPTIONAL, "names that thread or task by how it was started")
    FIELD(arguments, OBJECT, REQUIRED, "bound ones included"))
EVENT(EVENT_CALL_DELEGATED, "call.delegated", 1, OF_CALL, fold_delegated, "Before a sub-agent's run is made",
    CALL FIELD(child, STRING, REQUIRED, "the id of that run")
    FIELD(earlier, OBJECT, OPTIONAL, "in a trial, the `run` and `call` that it stands for")
    FIELD(original, STRING, OPTIONAL, "and the sub-agent's run of that call"))
EVENT(EVENT_CALL_WAITING, "call.waiting", 1, OF_CALL, fold_call_waiting, "A sleep or a wait for a signal begins",
    CALL
    FIELD(since, NUMBER, EXPECTED, "in Unix milliseconds")
    FIELD(until, NUMBER, OPTIONAL, "likewise; absent if it has no timeout")
    FIELD(inherited, NUMBER, OPTIONAL, "which of `waits.inherited` it stands for, from 1"))
EVENT(EVENT_CALL_OVERDUE, "call.overdue", 1, OF_ANY_CALL, fold_overdue,
    "A wait for the reply ran out. When the step runs again, the reply is withheld until it runs out again",
    CALL FIELD(after_ms, NUMBER, REQUIRED, "how long the step had run"))
EVENT(EVENT_CALL_ABANDONED, "call.abandoned", 1, OF_ANY_CALL, fold_abandoned,
    "The code will not get the reply: its client hung up, or its future was cancelled or timed out",
    CALL)
EVENT(EVENT_CALL_RECLAIMED, "call.reclaimed", 1, OF_ANY_CALL, fold_abandoned, "The code has got it after all",
    CALL)
EVENT(EVENT_CALL_COUNTED, "call.counted", 1, OF_CALL, fold_counted,
    "Before a call is first sent, if it counts toward the [total of a rule](../tools/rules.md#totals)",
    CALL
    FIELD(effect_id, STRING, OPTIONAL, "the write's id")
    FIELD(amounts, OBJECT, REQUIRED, "what it adds to each total"))
EVENT(EVENT_CALL_SENT, "call.sent", 1, OF_CALL, fold_sent, "Before each send of a write",
    CALL
    EFFECT(EXPECTED)
    FIELD(resend, BOOL, OPTIONAL, "the write's first request goes out again")
    FIELD(to_caller, BOOL, OPTIONAL, "it is handed to the run's caller")
    IDENTITY)
EVENT(EVENT_CALL_CLAIMED, "call.claimed", 1, OF_CALL, fold_claimed,
    "The caller is [about to carry out](../agents/agents.md#steps-and-tools-from-the-caller) a write. The wait goes on",
    CALL
    FIELD(claim, STRING, REQUIRED, "the caller's name for this attempt")
    FIELD(author, STRING, OPTIONAL, "the key that it used"))
EVENT(EVENT_WRITE_RESENT, "write.resent", 1, OF_CALL, fold_resent,
    "Before a resend, on a person's word, of another write that holds the call up",
    CALL EFFECT(REQUIRED))
EVENT(EVENT_WRITE_RESOLVED, "write.resolved", 1, OF_CALL, fold_resolved,
    "What a person or that resend says of a write in doubt. The call goes on, or starts over if that write was its own",
    CALL EFFECT(REQUIRED) OUTCOME(REQUIRED)
    FIELD(for_credential, BOOL, OPTIONAL, "the call's own send was refused for want of one, and keeps its approval")
    FIELD(result, ANY, OPTIONAL, "what came back")
    FAILURE(OPTIONAL, "or why nothing did"))
EVENT(EVENT_CALL_FINISHED, "call.finished", 1, OF_CALL, fold_call_finished, "The call ended. Can recur, after the status `unknown`",
    CALL
    EFFECT(OPTIONAL) IDENTITY
    FIELD(status, STRING, REQUIRED, "how it ended", .choices = call_status_names + CALL_UNKNOWN)
    OUTCOME(OPTIONAL)
    FIELD(earlier, OBJECT, OPTIONAL, "the `run` and `call` whose record answered it")
    FIELD(differences, OBJECT, OPTIONAL, "from that call")
    FIELD(trial, STRING, OPTIONAL, "[how a trial answered it](../agents/eval.md#how-calls-are-answered), with nothing sent",
          .choices = FIELDS("recorded", "repeated", "stand_in", "withheld"))
    FIELD(source, STRING, EXPECTED, "where the outcome came from", .choices = FIELDS("live", "journal"))
    FIELD(waited, OBJECT, OPTIONAL, "of a sleep or a wait for a signal: its `until`; `woken_by`, which is `time`, `signal`, `interrupt` or `lifetime`; the `ms` that passed; the number of its `signal`; and `rerun_ms`, what it took to get back there, which counts toward no limit")
    FIELD(result, ANY, OPTIONAL, "if it succeeded")
    FAILURE(OPTIONAL, "if it did not")
    FIELD(rules, ARRAY, OPTIONAL, "the names of the rules that denied it, or else that asked", .items = JSON_STRING)
    FIELD(child, STRING, OPTIONAL, "the sub-agent's run")
    FIELD(usage, OBJECT, OPTIONAL, "what the sub-agent spent")
    FIELD(effects, ARRAY, OPTIONAL, "the ids of its writes")
    FIELD(targets, ARRAY, OPTIONAL, "their targets")
    FIELD(in_doubt, BOOL, OPTIONAL, "whether one of them has an unknown outcome")
    FIELD(cause, STRING, OPTIONAL, "the sub-agent's [first cause](incidents.md#causes)")
    FIELD(lost_write, STRING, OPTIONAL, "if that is a write which never went through, its target"))

#undef STEP
#undef CALL
#undef TEXT
#undef MEMBERS
#undef FAILURE
#undef MAIL
#undef REPLY
#undef EFFECT
#undef IDENTITY
#undef OUTCOME
#undef FIELD
#undef EVENT
