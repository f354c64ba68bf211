"""A guarded evaluation gives the same loss and predictions as an unguarded one."""

import numpy
import pytest
import transformers
from guard import jobs

from oomcast.agent.guard.callback import GuardCallback
from oomcast.agent.guard.planning.memory import MemoryGauge


def evaluate(tmp_path, kind, model, guard, extra=None, **settings):
    with jobs.listening(watch_only=not guard) as events:
        settings = {"per_device_eval_batch_size": 8, "extra": extra, **settings}
        trainer = jobs.make_trainer(kind, model, tmp_path, **settings)
        trainer.add_callback(GuardCallback())
        return trainer.predict(jobs.samples(kind, 21)), jobs.Outcome(trainer, [], events).kinds


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("text", {}),
        ("text", {"prediction_loss_only": True}),
        ("text", {"eval_accumulation_steps": 2}),
        ("text", {"extra": {"preprocess_logits_for_metrics": lambda x, _: x.argmax(-1)}}),
        ("classification", {}),
    ],
)
def test_split_batches_give_the_same_loss_and_predictions(tmp_path, kind, settings):
    plain, _ = evaluate(tmp_path, kind, jobs.build(kind), False, **settings)

    guarded, kinds = evaluate(
        tmp_path, kind, jobs.wall(jobs.build(kind), "split"), True, **settings
    )

    assert "evaluation" in kinds
    assert guarded.metrics["test_loss"] == pytest.approx(plain.metrics["test_loss"], rel=1e-6)
    if plain.predictions is not None:
        numpy.testing.assert_allclose(guarded.predictions, plain.predictions, atol=1e-6)
        numpy.testing.assert_array_equal(guarded.label_ids, plain.label_ids)


def test_generation_is_split_and_its_loss_stays_a_mean(tmp_path):
    def generate(model, guard):
        args = transformers.Seq2SeqTrainingArguments(
            tmp_path, predict_with_generate=True, generation_max_length=4, use_cpu=True,
            remove_unused_columns=False, report_to="none", disable_tqdm=True,
        )  # fmt: skip
        with jobs.listening(watch_only=not guard) as events:
            extra = {"data_collator": jobs.collator("seq2seq"), "callbacks": [GuardCallback()]}
            trainer = transformers.Seq2SeqTrainer(model, args, **extra)
            return trainer.predict(jobs.samples("seq2seq", 8)), jobs.Outcome(None, [], events).kinds

    plain, _ = generate(jobs.build("seq2seq", attention="eager"), False)

    guarded, kinds = generate(jobs.wall(jobs.build("seq2seq", attention="eager"), "split"), True)

    assert "evaluation" in kinds
    assert guarded.metrics["test_loss"] == pytest.approx(plain.metrics["test_loss"], rel=1e-6)
    numpy.testing.assert_array_equal(guarded.predictions, plain.predictions)


@pytest.mark.parametrize("joined", [True, False])
def test_predictions_that_move_to_the_host_halfway_keep_their_order(tmp_path, monkeypatch, joined):
    settings = {"eval_do_concat_batches": joined}
    plain, _ = evaluate(tmp_path, "text", jobs.build("text"), False, **settings)
    monkeypatch.setattr(MemoryGauge, "room", lambda _: 4e6)

    guarded, kinds = evaluate(tmp_path, "text", jobs.build("text"), True, **settings)

    assert "host" in kinds
    for mine, theirs in zip(guarded.predictions, plain.predictions, strict=True):
        numpy.testing.assert_array_equal(mine, theirs)


def test_a_fault_in_preparing_is_reported_and_the_evaluation_goes_on(tmp_path, monkeypatch):
    plain, _ = evaluate(tmp_path, "text", jobs.build("text"), False)
    monkeypatch.setattr("oomcast.agent.guard.evaluation.GuardContext", None)

    guarded, kinds = evaluate(tmp_path, "text", jobs.build("text"), True)

    assert "fault" in kinds
    assert guarded.metrics["test_loss"] == plain.metrics["test_loss"]
