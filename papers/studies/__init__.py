"""The sections of the write-up, one in each file.

A file is named after the study in validation/studies whose results it reads. It defines `ORDER`
(its place on the page), `TITLE`, and `section(stored) -> Section`, which is called for each scale
that has results. Files that start with an underscore hold shared code.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType


def modules() -> dict[str, ModuleType]:
    names = sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))
    found = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    return dict(sorted(found.items(), key=lambda item: item[1].ORDER))
