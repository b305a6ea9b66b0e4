"""Ends a step whose code has ended while other threads run on."""

from __future__ import annotations

import _thread

from .. import session, work
from ..supervisor import CALL


def waits(step: session.Step) -> bool:
    """Whether the step ends a run that can write."""
    if step.waits == "error":
        return step.final or step.outcome[2] != "null"
    return step.waits == "always" or (step.waits == "answer" and step.final)


def is_over(step: session.Step) -> bool:
    heard = session.channel.heard
    catching_up = step.has_record and "caught_up" not in heard and bool(work.alive)
    return "cut" in heard or not (catching_up or (waits(step) and bool(work.awaited)))


def announce(step: session.Step) -> bool:
    """Whether the step has to go on. If so, the server gets its outcome, which stands whatever
    becomes of the work. Call with the channel's lock."""
    if not step.lingering and is_over(step):
        return False
    session.channel.send(CALL, session.outcome_frame("ended"))
    return True


def linger(step: session.Step) -> None:
    channel = session.channel
    while step.open:
        channel.wait(lambda: is_over(step))
        with channel.sending:
            step.open = not is_over(step)  # A thread may have given the answer just now.
    if not step.final:
        channel.wait(lambda: not channel.unanswered or "cut" in channel.heard)
    with channel.sending:
        if "cut" in channel.heard and waits(step):
            step.cut = work.cut_off()
        session.send_done()


def linger_apart(step: session.Step) -> None:
    """Lets the answering thread unwind, since the work may wait for what it does then."""
    try:
        _thread.start_new_thread(linger, (step,))
    except RuntimeError:
        linger(step)
