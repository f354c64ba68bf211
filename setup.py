"""Compiles the allocator and the replay loop where that is possible. They also run as they are."""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MODULES = (
    "oomcast.common.allocator.blocks",
    "oomcast.common.allocator.core",
    "oomcast.agent.forecast.replay.executor",
    "oomcast.agent.forecast.replay.cache_copy",
)
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # the C types are in the .pxd files
    "boundscheck": False,
    "initializedcheck": False,
    "wraparound": False,
}
# A job may run on another Python than oomcast, so the build is for the stable ABI where that has
# what Cython needs. `launch/bootstrap.py` hides such a build from a Python that cannot load it.
STABLE_ABI = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
LIMITED_API = {"py_limited_api": True, "define_macros": [("Py_LIMITED_API", "0x030B0000")]}


def extension(name: str) -> Extension:
    stem = f"src/{name.replace('.', '/')}"
    if not STABLE_ABI:
        return Extension(name, [f"{stem}.py"])
    # In a checkout, an earlier build for this very Python would be imported in its place.
    Path(stem + sysconfig.get_config_var("EXT_SUFFIX")).unlink(missing_ok=True)
    return Extension(name, [f"{stem}.py"], **LIMITED_API)


def extensions() -> list[Extension]:
    try:
        from Cython.Build import cythonize
    except ImportError:
        return []
    if os.environ.get("OOMCAST_PURE_PYTHON"):
        return []
    sources = list(map(extension, MODULES))
    compiled = cythonize(
        sources, build_dir="build", include_path=["src"], compiler_directives=DIRECTIVES, quiet=True
    )
    for each in compiled:
        each.optional = True  # no compiler is no error
    return compiled


class AllOrNothing(build_ext):
    """A compiled module cannot import an uncompiled one's classes."""

    def build_extensions(self) -> None:
        super().build_extensions()
        built = [Path(self.get_ext_fullpath(name)) for name in MODULES]
        if not all(path.exists() for path in built):
            for path in built:
                path.unlink(missing_ok=True)


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": AllOrNothing},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
