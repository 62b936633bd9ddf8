"""Python imports this at start-up, in each process of a command that `ulpfreeze run` started.

It waits for torch to be imported, and costs nothing before that. It must run on any Python 3.
"""

import os
import sys

_FOLDER = os.environ.get("ULPFREEZE_RUN")
_HERE = os.path.dirname(os.path.abspath(__file__))


def _leave_note(name: str, text: str = "") -> None:
    """Tell the command's own process how far this one got, in case it sees no optimizer."""
    try:
        with open(os.path.join(_FOLDER or "", name), "x") as file:
            file.write(text)
    except OSError:  # another process has left it already
        pass


def _start(imported: str) -> None:
    _leave_note("torch")
    try:
        if "ulpfreeze" not in sys.modules:  # it may be installed only in another environment
            from importlib import util

            path = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
            spec = util.spec_from_file_location("ulpfreeze", path)
            package = sys.modules["ulpfreeze"] = util.module_from_spec(spec)  # type: ignore[arg-type]
            spec.loader.exec_module(package)  # type: ignore[union-attr]
        from ulpfreeze.watch import worker

        worker.on_import(imported, _FOLDER or "")
    except Exception as error:  # a fault of ours must not end the training
        version = sys.version.split()[0]
        _leave_note("failed", "%s (Python %s): %r" % (sys.executable, version, error))  # noqa: UP031


class _Finder:
    """Calls `_start` once one of the modules has been executed."""

    def __init__(self) -> None:
        self._names, self._finding = ("torch", "transformers.trainer"), False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._names or self._finding:
            return None
        from importlib import util

        self._finding = True
        try:
            spec = util.find_spec(name)
        finally:
            self._finding = False
        # The loader of a source file belongs to that module alone, so it can be changed.
        loader = getattr(spec, "loader", None)
        if loader is None or getattr(loader, "name", None) != name:
            return spec
        execute = loader.exec_module

        def exec_module(module: object) -> None:
            del loader.exec_module
            execute(module)
            _start(name)

        loader.exec_module = exec_module
        return spec


def _run_the_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is under way looks it up


if __name__ == "sitecustomize":
    if _FOLDER:
        _leave_note("python")
        sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    _run_the_shadowed_sitecustomize()
