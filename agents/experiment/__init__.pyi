from .experiment import DEFAULT_AGENTS as DEFAULT_AGENTS
from .experiment import DEFAULT_BUDGET as DEFAULT_BUDGET
from .experiment import KIND as KIND
from .experiment import VERSION as VERSION
from .experiment import Experiment as Experiment
