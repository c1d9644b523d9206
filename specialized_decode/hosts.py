"""Opens a model that was pickled while accelerated by release 0.1, whose pickles name two modules below this
one.
"""

import sys

from .integrations.transformers import generate
from .planner import step_planning

sys.modules.update({f"{__name__}.transformers": generate, f"{__name__}.planning": step_planning})
