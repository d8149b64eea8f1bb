"""A lighter quick search, for kernels whose faults need neither many cases nor long ones."""

import os

from oracle.engine.settings import EFFORTS
from oracle.engine.targets import IN_WORKER
from oracle.engine.worker.schedule import LARGE, MEDIUM, SIZES

CASES = 160


def lighten():
    """A file of kernels calls this when it is imported. It changes only the worker's plan."""
    if IN_WORKER in os.environ:
        EFFORTS["quick"] = EFFORTS["quick"]._replace(cases=CASES)
        SIZES["cpu"][MEDIUM], SIZES["cpu"][LARGE] = (600, 2**20), (9000, 3 * 2**22)
