"""Gives `Module.named_modules` a loop in place of its recursion. It yields just the same.

Libraries walk a model again and again, to set it up, count its weights and save it, and so do we.
PyTorch's own walk passes each module up through a generator for every level above it, which is
nothing beside a real step, and much of a dry run.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch.nn import Module

from oomcast.agent import patching


def install() -> None:
    patching.replace(Module, "named_modules", named_modules)


def named_modules(
    self: Module, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, Module]]:
    memo = set() if memo is None else memo
    if self in memo:
        return
    if remove_duplicate:
        memo.add(self)
    yield prefix, self
    ours, levels = named_modules.__code__, [(prefix, iter(self._modules.items()))]
    while levels:
        above, children = levels[-1]
        for name, child in children:
            if child is None:
                continue
            name = f"{above}.{name}" if above else name
            if getattr(child.named_modules, "__code__", None) is not ours:  # It has its own walk.
                yield from child.named_modules(memo, name, remove_duplicate)
            elif child not in memo:
                if remove_duplicate:
                    memo.add(child)
                yield name, child
                if child._modules:
                    levels.append((name, iter(child._modules.items())))
                    break
        else:
            levels.pop()
