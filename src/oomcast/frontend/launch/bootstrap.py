"""Starts the agent in each Python process of the job.

This file is copied to `sitecustomize.py`, so every Python runs it, however old. That is why its
types are in comments.
"""

import os
import sys

SITE = os.path.dirname(os.path.abspath(__file__))
SCRATCH = os.path.dirname(SITE)


def _keep_bytecode_in(folder):  # type: (str) -> None
    """Cache in `folder` the bytecode of modules that have no valid `.pyc`.

    Compiling torch would otherwise take half a minute in every dry run.
    """
    import marshal
    from importlib.machinery import SourceFileLoader
    from importlib.util import source_hash

    compile_source, open_file, rename = SourceFileLoader.source_to_code, open, os.replace

    def source_to_code(self, data, path, *args, **kwargs):  # type: ignore[no-untyped-def]
        if kwargs or not isinstance(data, bytes):
            return compile_source(self, data, path, *args, **kwargs)
        name = repr((str(path).replace(SITE, ""), sys.flags.optimize))
        entry, stamp = os.path.join(folder, source_hash(name.encode()).hex()), source_hash(data)
        try:
            with open_file(entry, "rb") as file:
                if file.read(len(stamp)) == stamp:
                    return marshal.loads(file.read())
        except (OSError, EOFError, ValueError):
            pass
        code = compile_source(self, data, path, *args)
        try:
            with open_file(entry + str(os.getpid()), "wb") as new:
                new.write(stamp + marshal.dumps(code))
            rename(new.name, entry)
        except OSError:
            pass
        return code

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign]


def _mark_process():  # type: () -> None
    """Map a file, so that the supervisor sees in /proc which processes have the agent."""
    import ctypes
    import mmap

    with open(os.path.join(SCRATCH, "loaded"), "ab+", buffering=0) as file:
        file.write(b".")
        mark = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
    # The mark is never freed. Python would unmap it on its way out, while torch is still loaded.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(mark))


def _hide_stable_abi(package):  # type: (str) -> None
    """Have our modules run from their source, unless they were compiled for this very Python."""
    from importlib import machinery

    loaders = (
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES[:1]),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    )

    def finder_for(folder):  # type: (str) -> machinery.FileFinder
        if not folder.startswith(package + os.sep):
            raise ImportError(folder)
        return machinery.FileFinder(folder, *loaders)

    sys.path_hooks.insert(0, finder_for)


def _import_our_package():  # type: () -> None
    """Import oomcast by its real path, so that tracebacks outlive the scratch folder."""
    from importlib.util import module_from_spec, spec_from_file_location

    folder = os.path.realpath(os.path.join(SITE, "oomcast"))
    if tuple(sys.version_info) < (3, 11) or "t" in sys.abiflags:  # See setup.py.
        _hide_stable_abi(folder)
    spec = spec_from_file_location("oomcast", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules["oomcast"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)


def _hand_over():  # type: () -> None
    """Start this process again on the Python that stands in for the job's own, which is too old.

    That reaches it however it was started: by its path, by a script's first line, or after `conda
    activate`.
    """
    import ctypes

    count, words = ctypes.c_int(), ctypes.POINTER(ctypes.c_wchar_p)()
    ctypes.pythonapi.Py_GetArgcArgv(ctypes.byref(count), ctypes.byref(words))
    python = os.environ["OOMCAST_NEW_PYTHON"]
    os.execv(python, [python] + words[1 : count.value])  # noqa: RUF005


def _start_agent():  # type: () -> None
    if sys.prefix == os.environ.get("OOMCAST_OLD_PREFIX"):
        _hand_over()
    if tuple(sys.version_info) < (3, 10):
        with open(os.path.join(SCRATCH, "too-old"), "w") as file:
            file.write(sys.version.split()[0] + " " + sys.executable)
        return
    if os.environ.get("OOMCAST_BYTECODE"):
        _keep_bytecode_in(os.environ["OOMCAST_BYTECODE"])
    # A child that is given only part of the environment still belongs to this launch.
    os.environ["OOMCAST_REQUEST"] = os.path.join(SCRATCH, "request.json")
    _import_our_package()
    import oomcast.agent

    oomcast.agent.start()
    _mark_process()


def _run_theirs():  # type: () -> None
    """Import the `sitecustomize` that this file hides, if there is one."""
    ours = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != SITE]
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        sys.modules["oomcast_bootstrap"] = ours  # keeps the globals of the bytecode cache alive


if __name__ == "sitecustomize":
    try:
        if "oomcast.agent" not in sys.modules:  # one launch inside another: the inner one counts
            _start_agent()
    finally:
        _run_theirs()
