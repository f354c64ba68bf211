"""Templates and the planner, on pieces written by hand."""

import random
from types import SimpleNamespace

from oomcast.agent.forecast.model.batch_selection import Planner
from oomcast.agent.forecast.model.signature import Field, Signature
from oomcast.agent.forecast.model.template_store import Library
from oomcast.agent.forecast.model.trace import DROP, Recorder
from oomcast.agent.forecast.replay.compiled_trace import WIDTH
from oomcast.agent.virtual_gpu.journal import ALLOCATE, FREE, Allocation

WINDOW = 700


def batch(length):
    signature = Signature((Field("input_ids", "int64", (2, length)),), 2, length)
    return SimpleNamespace(signature=signature, counts=())


def sizes(length):
    return [4096 * length, *[length**2] * (length > WINDOW), 64 * length**2 + 512]


def piece(length):
    made = [Allocation(0, size, op=f"op{size == length**2}") for size in sizes(length)]
    return [(code, allocation) for code in (ALLOCATE, FREE) for allocation in made]


def learn(library, recorder, length, events=None):
    library.learn("pass", batch(length).signature, (), recorder.record(events or piece(length)))


def test_few_executions_predict_both_sides_of_a_window():
    lengths = random.Random(0).sample(range(16, 2000), 500)
    library, recorder, executed = Library(), Recorder(), []
    planner = Planner(library)
    for length in lengths:
        planner.consider("pass", batch(length))

    while chosen := planner.choose("pass"):
        executed.append(chosen.signature.length)
        learn(library, recorder, executed[-1])
        planner.review()

    assert executed[0] == max(lengths) and len(executed) < 30
    for length in lengths:
        template, predicted, exact = library.predict("pass", batch(length).signature.point())
        assert exact and template.expand(predicted) == sizes(length)


def test_with_too_few_samples_a_heavier_batch_stands_in():
    library, recorder = Library(), Recorder()
    for length in (100, 300):
        learn(library, recorder, length)

    template, predicted, exact = library.predict("pass", batch(200).signature.point())

    assert not exact and template.expand(predicted) == sizes(300)


def test_what_one_skeleton_frees_of_an_earlier_step_another_frees_at_the_same_place():
    library, recorder = Library(), Recorder()
    gradient = Allocation(0, 10**6, op="gradient")
    recorder.record([(ALLOCATE, gradient)])
    first, *rest = piece(100)
    learn(library, recorder, 100, [first, (FREE, gradient), *rest])
    learn(library, recorder, 900)

    tape = library.predict("pass", batch(900).signature.point()).template.tape

    assert list(tape.code[::WIDTH]).index(DROP) == 2
