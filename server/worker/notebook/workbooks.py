"""Makes a workbook's bytes repeat in a replay."""

from __future__ import annotations

from typing import Any

EARLIEST = (1980, 1, 1, 0, 0, 0)


def patch_writer(excel: Any) -> None:
    """openpyxl packs each sheet from a temporary file, whose time would go into the archive."""

    class ZipFile(excel.ZipFile):  # type: ignore[misc]
        def open(self, name: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            if mode == "w" and hasattr(name, "date_time"):
                name.date_time = EARLIEST
            return super().open(name, mode, *args, **options)

    excel.ZipFile = ZipFile
