"""Pickles each value apart, so that one that fails spoils no other. This runs in the child.

An object belongs to the first value that reaches it, and later values refer to it by that one's key
and a number. A value that cannot be pickled gets a digest of its description instead, by which a
copy that is made again can be told from it.
"""

from __future__ import annotations

import io
import sys
from _pickle import Pickler

from ..supervisor import signal
from . import descriptions, loading, reducing, sets, variables
from .parts import PART_BYTES, TooLarge, sha256

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .parts import Place, Writer

PROTOCOL = 5
ATOMS = {type(None), bool, int, float, complex, str, bytes, tuple, frozenset}
STRINGS = {str, bytes}
CONTAINERS = {list, dict, set, bytearray, *STRINGS}
DEFINITIONS = (type(sys), type, type(lambda: None))
MIN_BUFFER_BYTES = 4 << 10
MAX_MERGED_STRINGS = 5000
MIN_SHARED_STRING = 64 << 10  # Each value has its own copy of a shorter one.
MAX_ROUNDS = 4
TICK_SECONDS, MAX_IDLE_TICKS = 0.25, 4
# In bytes of a buffer that take as long to save.
COST_OF_AN_OBJECT = 128
COST_OF_A_BYTE = 3
MAX_FRAME = 128 << 10  # A pickler writes more than this at once only of a large string.


class Stalled(BaseException):
    """Not an `Exception`, which the code that hangs may catch."""


class Sink:
    """The file that a pickler writes to. It keeps the bytes of a small pickle."""

    def __init__(self, survey: Survey, writer: Writer | None) -> None:
        self.survey, self.writer = survey, writer
        self.data = bytearray()
        self.place: Place = []
        self.hash = sha256()

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)
        self.survey.idle_ticks = 0
        self.survey.writer.expect(len(view) * (COST_OF_A_BYTE if len(view) < MAX_FRAME else 1))
        if not self.writer:
            self.hash.update(view)
            return
        while len(self.data) + len(view) >= PART_BYTES:
            room = PART_BYTES - len(self.data)
            self.data += view[:room]
            self.place += self.writer.put(self.data, self.hash)
            self.data, view = bytearray(), view[room:]
        self.data += view


class Saver(Pickler):
    def __init__(self, survey: Survey, key: str, describing: bool = False) -> None:
        self.survey, self.key, self.describing = survey, key, describing
        self.sink = Sink(survey, None if describing else survey.writer)
        self.buffers: list[memoryview] = []
        super().__init__(self.sink, PROTOCOL, buffer_callback=self.is_in_band)
        self.owned: list[Any] = []
        self.exports: dict[int, Any] = {}  # What later values refer to.
        self.needs: dict[tuple[str, int], Any] = {}
        # Equal strings are saved as one, so that a value has the same digest once it is restored.
        self.texts: dict[str, str] = {}
        self.texts_left = sys.maxsize if describing else MAX_MERGED_STRINGS
        self.is_plain, self.is_opaque = True, False
        self.small: bytes | None = None

    def is_in_band(self, buffer: Any) -> bool:
        view = buffer.raw()
        if self.describing or len(view) < MIN_BUFFER_BYTES:
            return True
        self.buffers.append(view)
        return False

    def own(self, value: Any) -> None:
        if id(value) not in self.survey.owners:
            self.survey.owners[id(value)] = (self, len(self.owned))
            self.owned.append(value)
            self.survey.writer.expect(COST_OF_AN_OBJECT)

    def disown(self) -> None:
        for value in self.owned:
            del self.survey.owners[id(value)]
        self.survey.spent.append(self)

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS and not (kind in STRINGS and len(value) >= MIN_SHARED_STRING):
            if kind is not str or self.texts_left <= 0:
                return None
            self.texts_left -= 1
            return self.texts.setdefault(value, value)
        survey = self.survey
        if kind is dict and not survey.knows_namespaces and "__name__" in value:
            survey.fixtures = loading.namespace_names() | survey.fixtures
            survey.knows_namespaces = True
        if name := survey.fixtures.get(id(value)):
            return (name,)
        owner, number = survey.owners.get(id(value), (None, 0))
        if owner is None and kind in CONTAINERS:
            self.own(value)
        if owner is None or owner is self:
            return None
        self.needs[owner.key, number] = value
        return owner.key, number

    def reducer_override(self, value: Any) -> Any:
        survey = self.survey
        survey.idle_ticks, self.is_plain = 0, False
        try:
            if type(value) in survey.stalling:
                raise TypeError("its pickling hangs")
            recipe = reducing.reduce(value, self)
        except (Exception, SystemExit, Stalled) as error:
            if isinstance(error, Stalled):
                survey.stalling.add(type(value))
            if not self.describing:
                raise
            details, is_opaque = survey.describe(value)
            self.is_opaque |= is_opaque
            return list, (), (type(value).__name__, details)
        if recipe is not NotImplemented and reducing.has_identity(value, recipe, survey):
            self.own(value)
        return recipe

    def save_value(self, value: Any) -> None:
        is_long = type(value) in STRINGS and len(value) >= MIN_SHARED_STRING
        if (type(value) in ATOMS and not is_long) or id(value) in self.survey.owners:
            self.owned.append(marker := object())  # Number 0 is always the value itself.
            self.survey.owners[id(marker)] = (self, 0)
        else:
            self.own(value)
        self.dump(value)

    def store(self) -> dict[str, Any]:
        sink, survey = self.sink, self.survey
        self.small = None if sink.place else bytes(sink.data)
        body = sink.place + survey.writer.put(sink.data, sink.hash)
        buffers = [survey.writer.put(buffer, sink.hash) for buffer in self.buffers]
        return {
            "body": body,
            "buffers": buffers,
            "digest": sink.hash.digest(),
            "needs": [*self.needs],
        }

    def store_appendix(self) -> Place:
        """What the memo lets a second pickle say of the first one's objects."""
        layouts = [(s, x) for s in self.owned if type(s) is set and (x := sets.layout(s))]
        if not (layouts or self.exports):
            return []
        self.sink.data, self.sink.place = bytearray(), []
        self.dump((self.exports, layouts))
        return self.sink.place + self.survey.writer.put(self.sink.data)

    def try_loading(self) -> None:
        """A pickle that would not load is no use, and running the step again may still be."""
        if not self.is_plain and self.small:
            loader = loading.Loader(io.BytesIO(self.small), self.buffers, self.needs.__getitem__)
            loader.own_modules = self.survey.own_modules
            self.survey.spent += (loader, loader.load())


class Survey:
    def __init__(self, state: dict[str, Any], writer: Writer) -> None:
        self.state, self.writer = state, writer
        self.own_modules = variables.own_modules()
        self.fixtures = loading.fixture_names()
        self.knows_namespaces = False  # Few states hold one.
        self.owners: dict[int, tuple[Saver, int]] = {}
        self.saved: dict[str, dict[str, Any]] = {}
        self.unsaved: dict[str, dict[str, Any]] = {}
        self.sources: set[str] = set()  # The steps whose functions are saved.
        self.stalling: set[type] = set()
        self.described: dict[int, tuple[Any, bool]] = {}
        self.spent: list[Any] = []  # Kept, so that no finalizer runs and no id is used twice.
        self.idle_ticks = 0

    @classmethod
    def of(cls, state: dict[str, Any], writer: Writer) -> Survey:
        survey = cls(state, writer)
        signal.signal(signal.SIGALRM, survey.tick)
        signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)
        try:
            survey.take()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return survey

    def tick(self, _: int, frame: Any) -> None:
        """Stops code that hangs. Time in the worker's own functions is progress, or a full pipe."""
        ours = frame and frame.f_code.co_filename.startswith("<_reprise.")
        busy = ours and frame.f_globals["__package__"] == __package__
        self.idle_ticks += 0 if busy else 1
        if self.idle_ticks >= MAX_IDLE_TICKS:
            self.idle_ticks = 0
            raise Stalled

    def describe(self, value: Any) -> tuple[Any, bool]:
        """Only once, since describing may use a value up."""
        if id(value) not in self.described:
            self.spent.append(value)
            self.described[id(value)] = descriptions.describe(value)
        return self.described[id(value)]

    def attempt(self, action: Any, *arguments: Any) -> bool:
        self.idle_ticks = 0
        try:
            action(*arguments)
        except (TooLarge, MemoryError):
            raise
        except BaseException as error:
            self.spent.append(error)
            return False
        return True

    def pickle_all(self, keys: list[str]) -> list[Saver]:
        savers = []
        self.owners.clear()
        self.saved.clear()
        for key in keys:
            saver = Saver(self, key)
            if self.attempt(saver.save_value, self.state[key]):
                self.saved[key] = saver.store()
                savers.append(saver)
            else:
                saver.disown()
        self.spent += savers
        return savers

    def take(self) -> None:
        # Definitions come first, so that they can stay when their instances are corrected.
        keys = sorted(self.state, key=lambda k: not issubclass(type(self.state[k]), DEFINITIONS))
        for _ in range(MAX_ROUNDS):
            savers = self.pickle_all(keys)
            by_key = {saver.key: saver for saver in savers}
            for saver in savers:
                for (owner, number), value in saver.needs.items():
                    by_key[owner].exports.update({number: value} if number else {})
            for saver in savers:
                self.saved[saver.key]["appendix"] = saver.store_appendix()
            keys = [saver.key for saver in savers if self.attempt(saver.try_loading)]
            if len(keys) == len(savers):
                break
        for key in self.state:
            if key not in self.saved:
                self.unsaved[key] = self.fingerprint(key)

    def fingerprint(self, key: str) -> dict[str, Any]:
        saver = Saver(self, key, describing=True)
        described = self.attempt(saver.save_value, self.state[key])
        saver.disown()
        return {
            "digest": b"?" + (saver.sink.hash.digest() if described else b""),
            "needs": [*saver.needs],
            "opaque": saver.is_opaque or not described,
        }
