"""What makes a dry run quick changes nothing that the job sees."""

import sys
import textwrap

import pytest
from torch import nn

import oomcast
from oomcast.agent.forecast.record import module_walks

MIB = 2**20


def plan(tmp_path, script):
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    return oomcast.plan([sys.executable, "job.py"], gpu="T4", cwd=tmp_path, fixes=False)


def test_a_workers_tensors_keep_their_values_and_their_layout(tmp_path):
    answer = plan(
        tmp_path,
        """
        import torch

        def collate(rows):
            grid = torch.arange(24).view(4, 6) + rows[0]
            large, empty = torch.full((10**5,), 1.5), torch.empty(0, 3)
            return [grid, grid.t(), grid[1:, 2], grid > 7, grid.bfloat16(), large, empty]

        loader = torch.utils.data.DataLoader(range(3), num_workers=1, collate_fn=collate)
        for row, batch in enumerate(loader):
            for got, made in zip(batch, collate([row]), strict=True):
                assert torch.equal(got, made) and got.dtype == made.dtype
                assert got.stride() == made.stride()
            assert not batch[0].is_shared()
        torch.ones(8, 8).cuda() @ torch.ones(8, 8).cuda()
        """,
    )

    assert answer["verdict"] == "fits", answer["reasons"]


def test_a_cycle_from_before_the_imports_is_freed_when_the_script_collects(tmp_path):
    answer = plan(
        tmp_path,
        """
        import gc

        cycle = []
        cycle.append(cycle)
        import torch

        cycle.append(torch.empty(2**30, dtype=torch.uint8, device="cuda"))
        del cycle
        gc.collect()
        other = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        torch.ones(8, 8).cuda() @ torch.ones(8, 8).cuda()
        """,
    )

    assert 1024 * MIB < answer["gpus"][0]["peak_allocated"] < 1100 * MIB


class Hiding(nn.Sequential):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield f"{prefix}.hidden", self


@pytest.mark.parametrize("options", [{}, {"remove_duplicate": False}, {"prefix": "top"}])
def test_the_quick_walk_yields_what_pytorchs_does(monkeypatch, options):
    shared = nn.Sequential(nn.Linear(2, 2), nn.ModuleDict({"inner": nn.ReLU()}))
    model = nn.Sequential(shared, Hiding(nn.Tanh()), nn.ModuleList([nn.GELU(), shared]), nn.ELU())
    model.add_module("absent", None)
    stock = list(model.named_modules(**options))

    monkeypatch.setattr(nn.Module, "named_modules", module_walks.named_modules)

    assert list(model.named_modules(**options)) == stock and len(stock) >= 9
