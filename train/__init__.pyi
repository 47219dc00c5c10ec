from .plan import Plan as Plan
from .run import train as train
from .study.results import StudyResults as StudyResults
from .study.running import run_study as run_study
