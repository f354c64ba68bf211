from oomcast.api import Answer as Answer
from oomcast.api import explain as explain
from oomcast.api import plan as plan
from oomcast.api import scan as scan
from oomcast.errors import InputError as InputError
from oomcast.errors import OomcastError as OomcastError
from oomcast.guard.callback import GuardCallback as GuardCallback
from oomcast.guard.loop import Guard as Guard

__version__: str
