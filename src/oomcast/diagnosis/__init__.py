"""One set of rules from evidence to ranked causes."""

from oomcast.diagnosis.causes import Cause, title
from oomcast.diagnosis.run import diagnose_run

__all__ = ["Cause", "diagnose_run", "title"]
