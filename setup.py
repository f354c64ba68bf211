"""Compiles the allocator and the replay loop where that is possible. They also run as they are."""

import os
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


def extensions() -> list[Extension]:
    try:
        from Cython.Build import cythonize
    except ImportError:
        return []
    if os.environ.get("OOMCAST_PURE_PYTHON"):
        return []
    sources = [Extension(name, [f"src/{name.replace('.', '/')}.py"]) for name in MODULES]
    compiled = cythonize(
        sources, build_dir="build", include_path=["src"], compiler_directives=DIRECTIVES, quiet=True
    )
    for extension in compiled:
        extension.optional = True  # no compiler is no error
    return compiled


class AllOrNothing(build_ext):
    """A compiled module cannot import an uncompiled one's classes."""

    def build_extensions(self) -> None:
        super().build_extensions()
        built = [Path(self.get_ext_fullpath(name)) for name in MODULES]
        if not all(path.exists() for path in built):
            for path in built:
                path.unlink(missing_ok=True)


setup(ext_modules=extensions(), cmdclass={"build_ext": AllOrNothing})
