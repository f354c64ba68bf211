"""Launchers start rank 0 alone, with the world that they were asked for, and connect nowhere."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oomcast.agent import patching
from oomcast.common.capture.file import Writer
from oomcast.common.capture.job import Note
from oomcast.common.messages.text import text

GPUS = "OOMCAST_GPUS"  # the GPUs that a rank's node has at least
USUAL_NODE = 8  # a `--gpu` count above this is taken to cover all nodes
LARGEST_NODE = 16  # more ranks than this on one node stand for several usual ones
SHAPE_MEMORY = ("PYTORCH_", "TORCH_CUDNN_", "CUBLAS_", "DS_")  # prefixes of variables


def install(gpus: int | None, writer: Writer) -> None:
    world = _World(gpus, writer)
    for name, patch in (
        ("torch.distributed.launcher.api", _patch_torchrun),
        ("torch.multiprocessing.spawn", _patch_spawn),
        ("accelerate.commands.launch", _patch_accelerate),
        ("accelerate.utils.launch", _patch_port_check),
        ("deepspeed.launcher.runner", _patch_deepspeed),
    ):
        patching.when_imported(name)(functools.partial(patch, world))


class _World:
    def __init__(self, gpus: int | None, writer: Writer) -> None:
        self.gpus, self._writer = gpus, writer

    def enter(self, ranks: int, nodes: int) -> None:
        """Set the variables of rank 0, in a world of `ranks` processes on `nodes` machines."""
        if self.gpus:
            if self.gpus > USUAL_NODE and ranks == self.gpus * nodes:  # "one for each GPU"
                ranks = self.gpus
            self._compare(ranks, nodes, self.gpus)
        if ranks > LARGEST_NODE * nodes:
            nodes = -(-ranks // USUAL_NODE)
        local = -(-ranks // nodes)
        first = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "CROSS_RANK"), 0)
        sizes = {"WORLD_SIZE": ranks, "ROLE_WORLD_SIZE": ranks, GPUS: local}
        sizes |= {"LOCAL_WORLD_SIZE": local, "LOCAL_SIZE": local}
        sizes |= {"GROUP_WORLD_SIZE": nodes, "CROSS_SIZE": nodes}
        os.environ.update({name: str(value) for name, value in (first | sizes).items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")

    def _compare(self, ranks: int, nodes: int, gpus: int) -> None:
        if gpus not in (ranks, ranks // nodes):
            kind, message = ("guess", "few") if gpus < ranks // nodes else ("finding", "spare")
            self._writer.write(Note(kind, text(f"ranks.{message}_cards", ranks=ranks, gpus=gpus)))


def _run(command: list[str]) -> None:
    """On a failure the rank has said why, and a launcher's traceback would only bury that."""
    if code := subprocess.call(command):
        sys.exit(code if code > 0 else 128 - code)


def _patch_torchrun(world: _World, api: Any) -> None:
    """accelerate, LLaMA-Factory and ms-swift come through here too."""

    @patching.wrap(api, "launch_agent")
    def launch_agent(_: Any, config: Any, entrypoint: Any, args: list[Any], **__: Any) -> Any:
        world.enter(config.nproc_per_node * config.min_nodes, config.min_nodes)
        os.environ.update(TORCHELASTIC_RUN_ID=config.run_id or "none")
        os.environ.update(TORCHELASTIC_RESTART_COUNT="0", TORCHELASTIC_MAX_RESTARTS="0")
        if callable(entrypoint):
            return {0: entrypoint(*args)}
        _run([entrypoint, *(str(word).replace("${local_rank}", "0") for word in args)])
        return {0: None}


def _patch_spawn(world: _World, spawn: Any) -> None:
    @patching.wrap(spawn, "start_processes")
    def start_processes(
        original: Any, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any
    ) -> Any:
        if _is_distributed(fn):
            os.environ[GPUS], nprocs = str(nprocs), 1
        return original(fn, args, nprocs, *rest, **options)


def _is_distributed(function: Callable[..., Any]) -> bool:
    """Workers that only share out data must all run. Other ranks leave when they join a group."""
    with contextlib.suppress(OSError, TypeError):
        return "init_process_group" in inspect.getsource(inspect.getmodule(function) or function)
    return False


def _patch_accelerate(world: _World, launch: Any) -> None:
    @patching.wrap(launch, "_validate_launch_command")
    def validate(original: Any, args: Any) -> Any:
        args, defaults, *rest = original(args)
        if defaults is None and world.gpus is None and (args.num_processes or 1) > 1:
            args.multi_gpu = True  # as it would decide on a machine with that many GPUs
        args.machine_rank, args.main_process_ip = 0, "127.0.0.1"
        args.main_process_port = args.main_process_port or 29500
        args.deepspeed_multinode_launcher = "standard"  # the others log in to each node
        return args, defaults, *rest

    for name in ("sagemaker_launcher", "tpu_pod_launcher"):  # these would start a real job
        refusal = str(text("launch.elsewhere", program=name))
        patching.replace(launch, name, lambda *_, message=refusal: sys.exit(message))


def _patch_port_check(_: _World, launch: Any) -> None:
    """It would connect to a real job on this machine, and then refuse to start."""
    patching.wrap(launch, "is_port_in_use", optional=True)(lambda *_: False)


def _patch_deepspeed(world: _World, runner: Any) -> None:
    @patching.wrap(runner, "main")
    def main(_: Any, args: list[str] | None = None) -> None:
        options = runner.parse_args(args)
        devices = _deepspeed_gpus(runner, options, world.gpus)
        world.enter(sum(map(len, devices)), len(devices))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(int(os.environ[GPUS]))))
        if len(devices) > 1:
            os.environ.update(_deepspeed_variables())
        python = [sys.executable, "-u", *(["-m"] if options.module else [])]
        rank = [] if options.no_local_rank else ["--local_rank=0"]
        script = [options.user_script, *rank, *options.user_args]
        _run(script if options.no_python else python + script)


def _deepspeed_variables() -> dict[str, str]:
    """What DeepSpeed exports to each of several nodes, such as the allocator's settings."""
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    files = [path for path in (Path.home() / name, Path(name)) if path.is_file()]
    lines = [line.strip() for path in files for line in path.read_text().splitlines()]
    pairs = (line.split("=", 1) for line in lines if "=" in line[1:] and line[0] != "#")
    return {key: value.strip("\"'") for key, value in pairs if key.startswith(SHAPE_MEMORY)}


def _deepspeed_gpus(runner: Any, options: Any, gpus: int | None) -> list[list[int]]:
    """The GPUs of each node, by the rules of DeepSpeed's own `main`."""
    pool = runner.fetch_hostfile(options.hostfile)
    if not pool:
        if options.include.startswith("localhost:"):  # names GPUs of the real machine
            return [list(map(int, options.include.partition(":")[2].split(",")))]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        count = max(options.num_nodes, 1)  # the cluster's /job/hostfile is not on this machine
        devices = len(visible.split(",")) if visible else gpus or 1
        pool = dict.fromkeys(
            ["localhost", *(f"node-{index}" for index in range(1, count))], devices
        )
    nodes = list(runner.parse_inclusion_exclusion(pool, options.include, options.exclude).values())
    nodes = nodes[: options.num_nodes] if options.num_nodes > 0 else nodes
    return [list(range(options.num_gpus)) if options.num_gpus > 0 else slots for slots in nodes]
