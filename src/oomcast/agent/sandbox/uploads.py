"""A dry run sends nothing to the Hub or to a tracker. The launcher's variables do the rest."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from oomcast.agent import patching

# The methods of `HfApi` that change something on the Hub begin with one of these.
CHANGING = (
    *("add_", "batch_", "copy_", "create_", "delete_", "duplicate_", "merge_"),
    *("move_", "permanently_", "preupload_", "run_job", "super_squash", "sync_", "update_"),
    "upload_",
)
# Functions that become no-ops: module, class or "", name, result.
SKIPPED: tuple[tuple[str, str, str, Any], ...] = (
    ("transformers.integrations.integration_utils", "", "get_reporting_integration_callbacks", []),
    ("transformers.utils.hub", "PushToHubMixin", "push_to_hub", ""),
    ("datasets.arrow_dataset", "Dataset", "push_to_hub", ""),
    ("datasets.dataset_dict", "DatasetDict", "push_to_hub", ""),
    ("modelscope.hub.api", "HubApi", "create_model", ""),
    ("modelscope.hub.api", "HubApi", "push_model", None),
    ("modelscope.hub.api", "HubApi", "upload_file", None),
    ("modelscope.hub.api", "HubApi", "upload_folder", None),
    ("mlflow", "", "set_tracking_uri", None),
    ("swanlab", "", "login", None),
    ("wandb", "", "login", True),
)


def turn_off() -> None:
    patching.when_imported("huggingface_hub.hf_api")(_patch_hub)
    for module, *row in SKIPPED:
        patching.when_imported(module)(functools.partial(_skip, *row))
    for tracker in ("wandb", "swanlab"):
        patching.when_imported(tracker)(_force_disabled)


def _skip(owner: str, name: str, result: Any, module: Any) -> None:
    target = getattr(module, owner, None) if owner else module
    patching.wrap(target, name, optional=True)(lambda *_, **__: result)


def _force_disabled(tracker: Any) -> None:
    """An explicit `mode="online"` would win over the variable."""

    @patching.wrap(tracker, "init", optional=True)
    def init(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})


class _Receipt(str):
    """Answers for both `RepoUrl` and `CommitInfo`."""

    repo_id = url = commit_url = oid = property(str)
    pr_url = pr_num = pr_revision = None


def _patch_hub(module: Any) -> None:
    for name, method in list(vars(module.HfApi).items()):
        if name.startswith(CHANGING) and inspect.isfunction(method):
            patching.wrap(module.HfApi, name)(_pretend)
            if hasattr(module, name):  # the module's own functions are methods bound on import
                patching.replace(module, name, getattr(module.api, name))


def _pretend(_: Any, api: Any, /, *args: Any, **kwargs: Any) -> Any:
    receipt = _Receipt(kwargs.get("repo_id") or next(iter(args), ""))
    return api.run_as_future(lambda: receipt) if kwargs.get("run_as_future") else receipt
