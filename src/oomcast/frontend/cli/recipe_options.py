"""Adds the recipe's options, which common/catalog/recipe.py declares, to a command."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated

import typer

from oomcast.common.catalog.recipe import RECIPE_OPTIONS
from oomcast.frontend.plan.recipe import Recipe

Command = Callable[..., None]


def with_recipe(
    needs: str, *, without: Collection[str] = (), always: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Decorate a command so that typer sees the recipe's options in place of its `recipe`.

    The command also has a parameter `model`, and is called with a `Recipe` for that model. `needs`
    is the flag that the options go with, except for those in `always`. Those in `without` are left
    out.
    """
    names = [name for name in RECIPE_OPTIONS if name not in without]

    def decorate(command: Command) -> Command:
        parameters = []
        for parameter in inspect.signature(command, eval_str=True).parameters.values():
            if parameter.name == "recipe":
                parameters += [_parameter(name, "" if name in always else needs) for name in names]
            else:
                parameters.append(parameter)

        @functools.wraps(command)
        def wrapper(**arguments: object) -> None:
            recipe = Recipe(str(arguments["model"] or ""))
            for name in names:
                setattr(recipe, name, arguments.pop(name))
            command(recipe=recipe, **arguments)

        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _parameter(name: str, needs: str) -> inspect.Parameter:
    spec = RECIPE_OPTIONS[name]
    option = typer.Option(
        f"--{name}/--no-{name}" if spec.kind is bool else f"--{name}",
        metavar=spec.metavar,
        help=f"With {needs}: {spec.help}" if needs else spec.help[0].upper() + spec.help[1:],
        show_default=False,
    )
    annotation = Annotated[spec.kind | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
