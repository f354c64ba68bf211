"""One set of rules from evidence to ranked causes."""

from oomcast.frontend.diagnosis.causes import Cause, title
from oomcast.frontend.diagnosis.run import diagnose_run

__all__ = ["Cause", "diagnose_run", "title"]
