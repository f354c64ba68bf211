"""Turns the evidence of a failure into ranked causes. Every command uses these same rules."""

from oomcast.frontend.diagnosis.causes import Cause, title
from oomcast.frontend.diagnosis.run import diagnose_run

__all__ = ["Cause", "diagnose_run", "title"]
