from .comparing import compare as compare
from .comparison import Comparison as Comparison
from .exact import exact_value as exact_value
from .information import value_of_information as value_of_information
from .scenarios import Scenarios as Scenarios
