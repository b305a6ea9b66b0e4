"""Runs the calls of a tool-calling step, so that one failure loses no other's result."""

from __future__ import annotations

from .. import session, values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

# Of all the results together, as JSON: less than what a step's result may hold.
RESULT_BYTES = 48 << 10
MOST_THREADS = 16
SHORT_URL = 1000
CUT_SHORT = ("interrupted", "lifetime_limit")


class CutShort(str):
    """The error of a sleep or a wait for a signal that has ended before its time."""


def without_images(value: object) -> object:
    """Shows the images in a result, and puts a few words in their place. Base64 tells a model
    nothing, and would crowd out the rest."""
    if isinstance(value, dict):
        return {key: without_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_images(item) for item in value]
    is_url = isinstance(value, str) and value.startswith("data:") and ";base64," in value[:200]
    kinds = {kind.__name__ for kind in type(value).__mro__}
    if not is_url and kinds.isdisjoint({"Image", "AgentImage", "Figure"}):
        return value
    from ..steps import images

    if isinstance(value, str) and not value.startswith(images.URL_START):
        kind = value.partition(";")[0].removeprefix("data:")
        return value if len(value) < SHORT_URL else f"[a file of the type {kind}, not shown]"
    try:
        images.show_image(value)
    except (ValueError, TypeError, OSError) as error:
        return f"[an image that is not shown: {error}]" if is_url else value
    return f"[image {len(session.step.extras['images'])}]"


def outcome_of(call: Callable[[], object] | str) -> tuple[object, bool]:
    """The result or the error, and whether the call went well."""
    try:
        if isinstance(call, str):
            raise values.ToolError(call)
        return call(), True
    except (Exception, session.MayRepeat) as error:
        return (CutShort if getattr(error, "code", None) in CUT_SHORT else str)(
            f"Error: {error}"
        ), False


def in_turn(calls: tuple[Callable[[], object] | str, ...]) -> Iterator[tuple[object, bool]]:
    """What was to follow a wait must not happen early."""
    stopped = False
    for call in calls:
        outcome = outcome_of("Not made, because the wait before it failed." if stopped else call)
        stopped |= isinstance(outcome[0], CutShort)
        yield outcome


def as_text(outcome: tuple[object, bool], room: int) -> tuple[str, bool]:
    """The same as the model will read it."""

    def encode() -> str:
        value = without_images(outcome[0]) if session.is_notebook else outcome[0]
        return value if isinstance(value, str) else values.Encoder("the result").encode(value)

    text, encoded = outcome_of(encode)
    limit = room
    while limit and len(values.quote(shown := values.shorten(str(text), limit)).encode()) > room:
        limit //= 2
    return shown, outcome[1] and encoded


def call_tools(
    *calls: Callable[[], object] | str,
    then: Callable[[], object] | None = None,
    parallel: bool = False,
) -> list[str]:
    """A string in place of a call is why it cannot be made. `then` gives the final answer."""
    room = max(RESULT_BYTES // (len(calls) + 1), 64)
    if parallel and len(calls) > 1:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(MOST_THREADS) as pool:
            given = list(pool.map(outcome_of, calls))
        # In the calls' order, so that the images' numbers repeat.
        outcomes = [as_text(outcome, room) for outcome in given]
    else:
        outcomes = [as_text(outcome, room) for outcome in in_turn(calls)]
    results = [text for text, _ in outcomes]
    if then and all(went_well for _, went_well in outcomes):
        # The server may refuse the answer, and the model then needs the other results.
        session.step.extras["call_results"] = list(results)
        results.append(as_text(outcome_of(then), room)[0])
    elif then:
        results.append("Not given, because another call of this reply failed.")
    return results
