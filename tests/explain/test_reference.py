"""`explain` on real logs and snapshots, which are not distributed with the project."""

import json

from explain.made import answer


def founding(shared, number):
    (path,) = (shared / "logs").glob(f"founding-{number}-*.log")
    return answer(path.read_bytes())


def test_the_labelled_logs_get_their_facts_and_causes(shared):
    labels, right = sorted((shared / "logs").glob("*.json")), 0
    for path in labels:
        label, found = json.loads(path.read_bytes()), answer(path.with_suffix(".log").read_bytes())
        for name, expected in label["facts"].items():
            got = found["facts"][name]
            assert got == expected or abs(got - expected) <= expected / 1000, (path.name, name)
        ranked = [cause["id"] for cause in found["causes"]]
        accepted = {label["cause"], *label["also_acceptable"]}
        right += bool(accepted & set(ranked[: 1 if label["decidable_from_log"] else 3]))

    assert right >= 0.9 * len(labels)


def test_real_snapshots_tell_a_leak_from_a_long_batch(shared):
    causes = json.loads((shared / "reference/causes.json").read_bytes())
    paths = list((shared / "reference/traces").glob("*.pickle"))

    assert paths
    for path in paths:
        assert answer(path.read_bytes())["causes"][0]["id"] in causes[path.stem]


def test_growing_memory_is_the_logits_of_a_long_batch(shared):
    found = founding(shared, 1)

    assert found["shapes"][0].startswith("24 x 1632 x 32000 fp32: the logits")
    assert "only ever rises" in " ".join(found["notes"])


def test_missing_settings_are_named_and_a_second_person_is_answered_apart(shared):
    first, second = founding(shared, 2)["failures"]

    assert "Neither bf16 nor fp16 is set" in " ".join(first["notes"])
    assert "checkpointing is not set" in " ".join(first["notes"])
    assert second["shapes"][0].startswith("16 x 6401 x 6401")


def test_several_shapes_an_implicit_device_map_and_a_futile_setting(shared):
    found = founding(shared, 3)

    assert [shape.partition(" fp32")[0] for shape in found["shapes"]] == [
        "1 x 28 x 9432 x 9432",
        "1 x 16424 x 151666",
    ]
    assert 'device_map="auto"' in " ".join(found["notes"])
    assert "max_split_size_mb" in found["futile"][0]


def test_identical_figures_at_different_steps_are_one_batch(shared):
    first = founding(shared, 4)["causes"][0]

    assert (first["id"], first["confidence"]) == ("long-batch", "high")
    assert "nothing leaks" in first["evidence"][0]


def test_data_parallel_gets_the_torchrun_command(shared):
    found = founding(shared, 5)

    assert found["causes"][0]["id"] == "data-parallel"
    assert found["fixes"][0]["lines"][0].startswith("torchrun --nproc_per_node 4 main.py")
