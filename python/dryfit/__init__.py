"""A virtual cluster cost simulator: does the model fit, how long is a step, and what does it cost?

>>> import dryfit
>>> dryfit.run("llama-3-8b", cluster="h100-sxm", prompt=2048, output=128).fits
True

Each function is the command of the same name, and takes its flags as keywords.
"""

from . import results
from ._commands import inspect, plan, run, serving, sweep
from ._errors import Error, InputError, UsageError, VerdictError
from ._native import version as __version__
from ._record import Record, Result

__all__ = [
    "Error",
    "InputError",
    "Record",
    "Result",
    "UsageError",
    "VerdictError",
    "__version__",
    "inspect",
    "plan",
    "results",
    "run",
    "serving",
    "sweep",
]
