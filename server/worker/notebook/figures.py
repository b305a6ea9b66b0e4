"""`show()` of matplotlib and Pillow, which have no screen here."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import session
from ..patching import wrap
from ..steps import images
from ..supervisor import OUTPUTS

last_shown: list[Any] = []


def keep(data: bytes) -> str:
    stem, number = f"{OUTPUTS}/figure-{session.step.number}", 1
    while os.path.lexists(path := f"{stem}-{number}.{images.kind_of(data)}"):
        number += 1
    with open(path, "wb") as file:
        file.write(data)
    return path


def present(picture: Any) -> None:
    """Shows it to the model. It is kept too, since the task may have asked for it, and a step that
    gives the answer keeps no images."""
    if session.cells:
        session.cells.show(picture)
        return
    data = images.read(picture)
    source = session.step.source
    if not (OUTPUTS in source and ("savefig(" in source or ".save(" in source)):
        print(f"[The figure was saved as {keep(data)}]")
    try:
        images.show_image(data)
    except (ValueError, RuntimeError) as error:
        print(f"[The figure is not shown: {error}]")


def patch_pyplot(pyplot: Any) -> None:
    @wrap(pyplot)
    def show(plain: Any, *args: Any, **options: Any) -> None:
        """Closes the figures as a notebook does, or the next chart would be drawn over them."""
        for number in pyplot.get_fignums():
            last_shown[:] = [pyplot.figure(number)]
            present(last_shown[0])
            pyplot.close(number)

    @wrap(pyplot)
    def gcf(plain: Any) -> Any:
        """savefig() after show() would save an empty figure."""
        saving = sys._getframe(2).f_code.co_name == "savefig"
        return last_shown[0] if saving and last_shown and not pyplot.get_fignums() else plain()

    @wrap(pyplot.Figure, "show")
    def show_figure(plain: Any, figure: Any, *args: Any, **options: Any) -> None:
        present(figure)


def patch_pillow(module: Any) -> None:
    @wrap(module.Image)
    def show(plain: Any, image: Any, *args: Any, **options: Any) -> None:
        present(image)
