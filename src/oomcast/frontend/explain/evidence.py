"""A log's figures as the evidence that the rules take."""

from __future__ import annotations

from oomcast.common.messages.text import text
from oomcast.frontend.diagnosis.evidence import Evidence
from oomcast.frontend.explain.parse.failures import OVERHEAD, Case

# Bytes for each trained parameter beyond a 16-bit weight, at the least: a gradient and two moments.
STATE_BYTES = 6
SIBLING_GAP = 20  # ranks of one launcher have process ids about this close


def evidence_of(case: Case) -> Evidence:
    phase, frame = case.phase
    evidence = Evidence(
        measured=False,
        limit=case.limit,
        phase=phase,
        requested=case.size("requested"),
        allocated=case.size("allocated"),
        reserved=case.reserved,
        elsewhere=0 if siblings(case) else elsewhere(case),
        building_state=case.marked("building_state") is not None,
    )
    evidence.sources["elsewhere"] = case.message.line.place()
    if frame and (quote := frame.quote()):
        evidence.sources["phase"] = quote
    if phase in ("setup", "optimizer", "forward", None) and not case.settled:
        _estimate_model(case, evidence)
    if case.growth and not case.growth.high_water and not case.repeated_at:
        evidence.growth, evidence.step = case.growth.per_step, case.growth.steps + 1
        evidence.sources["growth"] = case.growth.last.quote()
    return evidence


def elsewhere(case: Case) -> int:
    """What others hold, if the request would have fitted without them."""
    if case.capped or case.size("allocated") + case.size("requested") > case.size("capacity"):
        return 0
    overhead = case.own - case.reserved if case.own else OVERHEAD
    return max(0, case.outside - min(overhead, OVERHEAD))


def siblings(case: Case) -> list[int]:
    """Ids of the processes on the card, where they look like ranks of one job that fill it."""
    large = sorted(pid for pid, size in case.message.processes if size > OVERHEAD)
    together = len(large) > 1 and large[-1] - large[0] <= SIBLING_GAP * (len(large) - 1)
    return large if together and elsewhere(case) > 0.15 * case.size("capacity") else []


def memory_of(case: Case) -> dict[str, int]:
    """Where the card's memory was."""
    if not case.size("allocated"):
        return {}
    parts = {"tensors": case.size("allocated"), "cache": case.reserved - case.size("allocated")}
    if case.own and case.outside:
        overhead = min(case.own - case.reserved, case.outside)
        parts |= {"overhead": overhead, "others": case.outside - overhead}
    else:
        parts["outside"] = case.outside or case.size("driver")
    parts["free"] = case.size("free")
    blur = case.size("capacity") / 1000
    return {name: size for name, size in parts.items() if size > (blur if name == "others" else 0)}


def _estimate_model(case: Case, evidence: Evidence) -> None:
    """Lower bounds from the model's size, left out where the log does not say how it is spread."""
    job, parameters = case.job, case.model.parameters
    spread = (
        job.on("device_map") or case.marked("device_map") or (job.visible > 1 and not job.ranks)
    )
    unknown_stage = job.on("deepspeed") and not job.zero_stage
    if not (parameters and case.model.certain) or spread or unknown_stage or job.offloads:
        return
    bits = job.number("bits") or (4 if job.on("4bit") else 8 if job.on("8bit") else 16)
    if any(mark in case.model.name.lower() for mark in ("int4", "4bit", "gptq", "awq", "int8")):
        bits = 4
    shards = job.ranks or job.visible or 8
    stage = 3 if job.on("fsdp") else job.zero_stage or 0
    evidence.weights = parameters * bits // 8 // (shards if stage == 3 else 1)
    if job.word("method") == "full" or (job.spelled_out and not job.adapters and bits == 16):
        trained = job.number("trainable") or parameters
        evidence.state = trained * STATE_BYTES // (shards if stage else 1)
    source = text("clues.estimated", model=case.model.name, billions=parameters / 1e9, bits=bits)
    evidence.sources |= {"weights": source, "state": source}
