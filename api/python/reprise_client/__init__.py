"""A client for the Reprise agent server. The smolagents executor is in `.smolagents`."""

from .client import Client
from .errors import APIError, ConnectionFailed, RepriseError
from .shapes import (
    Batch,
    Call,
    Decided,
    Earlier,
    Event,
    FailureGroup,
    File,
    Forecast,
    Run,
    Schedule,
    Step,
    Waiting,
)

__all__ = [
    "APIError",
    "Batch",
    "Call",
    "Client",
    "ConnectionFailed",
    "Decided",
    "Earlier",
    "Event",
    "FailureGroup",
    "File",
    "Forecast",
    "RepriseError",
    "Run",
    "Schedule",
    "Step",
    "Waiting",
]
