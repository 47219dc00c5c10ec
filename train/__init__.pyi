from .plan import Plan as Plan
from .run import train as train
