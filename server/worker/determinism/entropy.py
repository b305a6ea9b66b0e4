"""Randomness that derives from the run's seed and the lane, and so repeats."""

from __future__ import annotations

import posix
import sys

from .. import session
from ..patching import replace, when_imported
from . import lanes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def derive(label: str, size: int) -> bytes:
    try:
        shake = __import__("_sha3").shake_256
    except ImportError:  # Some builds have only OpenSSL's, which is slower to load.
        shake = __import__("hashlib").shake_256
    data: bytes = shake(f"{session.seed}{session.step.salt} {label}".encode()).digest(size)
    return data


def urandom(size: int, /) -> bytes:
    if size < 0:
        raise ValueError("negative argument not allowed")
    lane = lanes.current.lane
    lane.draws += 1
    return derive(f"{lane.name} {lane.draws}", size)


def getrandom(size: int, flags: int = 0) -> bytes:
    return urandom(size)


class SharedRandom:
    """The generator behind the functions of `random`. It is left at full speed until a thread
    starts; from then on each lane but the main one has a generator of its own."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.shared = module._inst
        self.chosen: str | None = None  # Stands for the seed, if the code has chosen one.
        self.is_split = False
        for name in ("seed", "setstate"):
            replace(module, name, self.seeder(name))
        self.reseed()

    def reseed(self) -> None:
        if self.chosen is None:
            self.shared.seed(derive(f"{lanes.main.name} random", 32))

    def enter_child(self) -> None:
        self.chosen = None
        self.reseed()

    def generator(self) -> Any:
        lane = lanes.current.lane
        if lane is lanes.main:
            return self.shared
        if lane.generator is None:
            seed = (
                f"{self.chosen} {lane.name}" if self.chosen else derive(f"{lane.name} random", 32)
            )
            lane.generator = self.module.Random(seed)
        return lane.generator

    def seeder(self, name: str) -> Callable[..., None]:
        def seed(*args: Any, **options: Any) -> None:
            generator = self.generator()
            getattr(generator, name)(*args, **options)
            if generator is self.shared:
                self.chosen = str(hash(self.module.Random.getstate(generator)[1]))

        return seed

    def split(self) -> None:
        if self.is_split:
            return
        self.is_split = True
        namespace = vars(sys.modules["__main__"])
        # The module's other functions draw through these methods of the shared generator.
        for name in ("random", "getrandbits", "gauss", "getstate"):
            plain = getattr(self.module, name)
            replace(self.module, name, self.router(name))
            routed = vars(self.shared)[name] = getattr(self.module, name)
            namespace.update({key: routed for key, v in list(namespace.items()) if v is plain})

    def router(self, name: str) -> Callable[..., Any]:
        method = getattr(self.module.Random, name)
        return lambda *args, **options: method(self.generator(), *args, **options)


shared: SharedRandom


def patch_random(module: Any) -> None:
    global shared
    plain_seed = module.Random.seed

    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        plain_seed(self, urandom(32) if a is None else a, version)

    module.Random.seed = seed
    shared = SharedRandom(module)
    session.on_step.append(shared.reseed)
    lanes.on_thread.append(shared.split)
    posix.register_at_fork(after_in_child=shared.enter_child)
    if session.threads:
        shared.split()


def patch_tempfile(module: Any) -> None:
    # One sequence of names would be shared by all threads, and any may be first to probe /tmp.
    probe = module._get_default_tempdir
    module._get_default_tempdir = lambda *args: lanes.current.lane.aside().run(probe, *args)
    module._get_candidate_names = module._RandomNameSequence


def install() -> None:
    """Call before `os` is imported, which copies these functions."""
    replace(posix, "urandom", urandom)
    if hasattr(posix, "getrandom"):
        replace(posix, "getrandom", getrandom)
    when_imported("random", patch_random)
    when_imported("tempfile", patch_tempfile)
