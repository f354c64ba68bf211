"""Runs a test in a process of its own, since the virtual GPU cannot be switched off again."""

import functools
import multiprocessing
import os
import runpy
import traceback
from multiprocessing import forkserver
from unittest import mock

import pytest

from oomcast.common.capture.request import Request
from oomcast.common.catalog.gpus import find_gpu

_context = multiprocessing.get_context("forkserver")
_server = forkserver.ForkServer()  # not the shared one, into which other tests load transformers
_server.set_forkserver_preload(["torch", "torch._refs", "torch._dynamo"])
records = []  # In the test's own process, this holds what the virtual GPU wrote.


class _Writer:
    def write(self, *written):
        records.extend(written)


def notes(kind=None):
    """The message ids of the notes that the virtual GPU has written so far."""
    found = [record for record in records if type(record).__name__ == "Note"]
    return [note.text.id for note in found if kind in (None, note.kind)]


def on_gpu(gpu_spec="h100", **request):
    """Decorate a test to run on a virtual GPU, such as "h100". The rest are `Request`'s fields.

    A test that has a `gpu_spec` parameter runs on that GPU instead.
    """

    def decorate(test):
        @functools.wraps(test)
        def outside(**arguments):
            ours, theirs = _context.Pipe()
            job = test.__code__.co_filename, test.__name__, arguments, gpu_spec, request, theirs
            process = _context.Process(target=_inside, args=job)
            with mock.patch.object(
                forkserver, "connect_to_new_process", _server.connect_to_new_process
            ):
                process.start()
            theirs.close()
            failure = ours.recv() if ours.poll(600) else "it hung"
            process.kill()
            if failure:
                pytest.fail(failure, pytrace=False)

        return outside

    return decorate


def _inside(file, name, arguments, gpu_spec, request, pipe):
    """Run the test in the new process, and send back its traceback, or None if it passed."""
    try:
        for variable in ("CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF"):
            os.environ.pop(variable, None)
        os.environ["HF_HUB_OFFLINE"] = "1"
        from oomcast.agent import virtual_gpu

        virtual_gpu.install(
            Request(gpu_spec=find_gpu(arguments.get("gpu_spec", gpu_spec)), **request), _Writer()
        )
        from oomcast.agent.forecast.record import owners
        from oomcast.agent.virtual_gpu.machine import machine

        owners.models.install(machine.journal)
        runpy.run_path(file)[name].__wrapped__(**arguments)
        pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())
