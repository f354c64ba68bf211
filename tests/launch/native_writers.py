"""A job that changes the folder `out` from compiled code, with each library that is installed."""

import importlib.util
import os
import pickle
import sys
from pathlib import Path

import numpy

OLD = "out/log.txt"  # It exists, and each library writes over it.


def pyarrow():
    import pandas
    import pyarrow
    from pyarrow import dataset, fs, orc, parquet

    table = pyarrow.table({"x": [1, 2], "part": ["a", "b"]})
    for folder in ("out/checkpoint-500", os.path.abspath("out/fresh")):
        dataset.write_dataset(
            table, folder, format="parquet", existing_data_behavior="delete_matching"
        )
        assert os.listdir(folder) == ["part-0.parquet"]
        assert dataset.dataset(folder).to_table() == table
    parquet.write_to_dataset(table, Path("out/parts"), partition_cols=["part"])
    table.to_pandas().to_parquet("out/parts", partition_cols=["part"])
    assert len(pandas.read_parquet("out/parts")) == 4
    orc.write_table(table, OLD)
    assert orc.read_table(OLD) == table

    local = pickle.loads(pickle.dumps(fs.LocalFileSystem()))
    assert isinstance(local, fs.LocalFileSystem) and isinstance(local, fs.FileSystem)
    local.move("out/notes.txt", "out/moved.txt")
    with local.open_append_stream("out/moved.txt") as stream:
        stream.write(b"er")
    fs.copy_files("out/moved.txt", "out/adapter.bin")
    assert Path("out/adapter.bin").read_text() == "older"
    fs.SubTreeFileSystem(os.path.abspath("out"), local).delete_file("adapter.safetensors")
    by_uri, path = fs.FileSystem.from_uri(Path("out/checkpoint-1000").absolute().as_uri())
    by_uri.delete_dir(path)
    assert not {"notes.txt", "adapter.safetensors", "checkpoint-1000"} & set(os.listdir("out"))


def torch():
    import torch

    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 3), torch.ones(2)), OLD)
    assert torch.jit.load(OLD).weight.shape == (3, 2)


def polars():
    import polars

    frame = polars.DataFrame({"x": [1, 2]})
    frame.write_parquet(OLD)
    polars.scan_parquet(OLD).sink_csv("out/notes.txt")
    assert polars.read_csv("out/notes.txt").equals(frame)
    frame.write_parquet("out", partition_by="x")


def cv2():
    import cv2

    assert cv2.imwrite("out/image.png", numpy.zeros((2, 2), numpy.uint8))
    assert cv2.imread("out/image.png").shape == (2, 2, 3)


def soundfile():
    import soundfile

    soundfile.write(OLD, numpy.zeros(8), 8000, format="WAV")
    assert len(soundfile.read(OLD)[0]) == 8


def faiss():
    import faiss

    faiss.write_index(faiss.IndexFlatL2(4), OLD)
    assert faiss.read_index(OLD).d == 4


def duckdb():
    import duckdb

    with duckdb.connect("out/runs.duckdb") as database:
        database.execute("create table runs as select 1")
    assert duckdb.connect("out/runs.duckdb", read_only=True).sql("from runs").fetchall() == [(1,)]


def lmdb():
    import lmdb

    with lmdb.open("out") as database, database.begin(write=True) as transaction:
        transaction.put(b"key", b"value")
    assert lmdb.open("out", readonly=True).begin().get(b"key") == b"value"


for use in (pyarrow, torch, polars, cv2, soundfile, faiss, duckdb, lmdb):
    if importlib.util.find_spec(use.__name__):
        use()
        print(use.__name__, file=sys.stderr)
print("all done")
