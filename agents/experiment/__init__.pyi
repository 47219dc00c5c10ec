from .campaign import DEFAULT_AGENTS as DEFAULT_AGENTS
from .choosing.choosers import DEFAULT_BUDGET as DEFAULT_BUDGET
from .experiment import Experiment as Experiment
from .records.storage import KIND as KIND
from .records.storage import VERSION as VERSION
