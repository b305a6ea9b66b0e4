"""A client for the Reprise agent server. The smolagents executor is in `.smolagents`."""

from .client import Client
from .errors import APIError, ConnectionFailed, RepriseError
from .shapes import Call, Decided, Earlier, Event, FailureGroup, File, Run, Step, Waiting

__all__ = [
    "APIError",
    "Call",
    "Client",
    "ConnectionFailed",
    "Decided",
    "Earlier",
    "Event",
    "FailureGroup",
    "File",
    "RepriseError",
    "Run",
    "Step",
    "Waiting",
]
