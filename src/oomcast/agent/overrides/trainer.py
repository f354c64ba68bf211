"""transformers' TrainingArguments and Trainer."""

from __future__ import annotations

from typing import Any

from oomcast.agent import patching
from oomcast.agent.overrides import deepspeed, models
from oomcast.agent.overrides.requested import RequestedChanges
from oomcast.common.catalog.frameworks import SETTINGS, own_keys


def install(requested: RequestedChanges) -> None:
    @patching.when_imported("transformers.training_args")
    def _(module: Any) -> None:
        # Before __post_init__, which derives the mixed precision and the plugins from the fields.
        @patching.wrap(module.TrainingArguments, "__post_init__")
        def _(original: Any, arguments: Any) -> Any:
            requested.has_trainer = True
            _set_fields(arguments, requested)
            deepspeed.add_to(arguments, requested)
            return original(arguments)

    @patching.when_imported("transformers.trainer")
    def _(module: Any) -> None:
        # By now the script has added its own adapter, if it has one.
        @patching.wrap(module.Trainer, "__init__")
        def _(original: Any, trainer: Any, model: Any = None, *args: Any, **kwargs: Any) -> Any:
            if requested.pending("lora") and hasattr(model, "config"):
                model = models.with_lora(model, requested.take("lora"))
            requested.model = None
            return original(trainer, model, *args, **kwargs)


def _set_fields(arguments: Any, requested: RequestedChanges) -> None:
    for name, value in requested.changes.items():
        fields = own_keys("trainer", name, value) if name in SETTINGS else {name: value}
        if fields and fields.keys() <= arguments.__dataclass_fields__.keys():
            requested.take(name)
            for field, setting in fields.items():
                setattr(arguments, field, setting)
