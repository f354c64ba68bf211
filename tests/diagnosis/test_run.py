"""The causes that are diagnosed from the failure in a capture, and their order."""

import pytest

from oomcast.common.capture.file import Capture
from oomcast.common.capture.job import Setup
from oomcast.common.capture.memory import Batch, Failure, Leak, Moment, TensorInfo, Usage
from oomcast.frontend.diagnosis import diagnose_run

GIB = 2**30


def failed(*more, phase="forward", length=1000, needs=30, typical=30, asked="activations", **held):
    """A failure at step 11 on a GPU with room for 24 GiB. Sizes are GiB."""
    breakdown = {kind: size * GIB for kind, size in {"weights": 10, **held}.items()}
    moment = Moment(11, phase, 22 * GIB, 24 * GIB, breakdown, batch=Batch(length=length))
    failure = Failure(0, 10, GIB, moment, TensorInfo(GIB, asked), step_needs=needs * GIB)
    usage = Usage(0, 24 * GIB, 0, 0, 0, 0, typical_allocated=typical * GIB, typical_length=1000)
    return Capture(records=[failure, usage, *more])


SECOND_GPU = Usage(1, 24 * GIB, 0, 0, 12 * GIB, 12 * GIB)


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        (failed(phase="setup", asked="weights"), ["weights"]),
        (failed(phase="setup", asked="optimizer"), ["optimizer"]),
        (failed(phase="backward", gradients=10, optimizer=20), ["optimizer"]),
        (failed(phase="optimizer", gradients=5, optimizer=5), ["optimizer", "activations"]),
        (failed(Leak(0, GIB), length=2000, typical=20), ["leak", "long-batch", "activations"]),
        (failed(Leak(0, 512), length=2000, typical=20), ["long-batch", "activations"]),
        (failed(phase="evaluation", length=2000, typical=20), ["evaluation", "activations"]),
        (failed(length=1500, typical=20, needs=23), ["long-batch", "fragmentation", "activations"]),
        (failed(length=1499, typical=20, logits=9), ["logits"]),
        (failed(length=2000, typical=25, attention=9), ["attention"]),
        (failed(needs=23, typical=23), ["fragmentation", "activations"]),
        (failed(logits=7, activations=5), ["logits", "activations"]),
        (
            failed(Setup(parallelism="data-parallel", trainable=1000), SECOND_GPU, gradients=20),
            ["data-parallel", "activations"],
        ),
        (failed(Setup(parallelism="device-map"), SECOND_GPU, logits=9), ["logits", "placement"]),
    ],
)
def test_the_first_cause_that_holds_leads_and_the_others_follow(capture, expected):
    causes = diagnose_run(capture)

    assert [cause.id for cause in causes] == expected
    assert causes[0].confidence == "high"


def test_a_run_that_fits_has_no_cause():
    assert diagnose_run(Capture(records=[SECOND_GPU, Leak(1, GIB)])) == []


def test_evidence_gives_the_figures():
    [cause, _] = diagnose_run(failed(length=1633, typical=20))

    assert "1,633 tokens" in cause.evidence[0].render("en")
    assert "1,000" in cause.evidence[0].render("zh")
