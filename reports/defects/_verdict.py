"""Ends a script with 1 if its defect shows, 0 if it does not, and 2 if it could not run.

Python ends with 1 on any error, so each script imports this before all else.
"""

import os
import sys
import traceback


def verdict(what, got, expected, tolerance=0.01):
    print(f"{what} is {float(got):.6g}, and should be {expected:.6g}")
    sys.exit(not abs(float(got) - expected) <= tolerance)


def _could_not_run(*error):
    traceback.print_exception(*error)
    sys.stdout.flush()
    os._exit(2)


sys.excepthook = _could_not_run
