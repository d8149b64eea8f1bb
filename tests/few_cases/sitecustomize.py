"""With this folder on PYTHONPATH, every effort of a command is a few cases.

It is for tests of what surrounds the search: words, files and exit codes.
"""

import sys

if "oracle" in " ".join(sys.orig_argv):
    from oracle.engine.settings import EFFORTS, Effort

    EFFORTS.update(dict.fromkeys(EFFORTS, Effort(48, 4, 0)))
