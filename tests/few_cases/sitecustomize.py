"""With this folder on PYTHONPATH, every effort of a command is a few cases.

It is for tests of what surrounds the search: words, files and exit codes.
"""

import sys

if "oracle" in " ".join(sys.orig_argv):
    from oracle.engine import settings

    settings.EFFORTS.update(dict.fromkeys(settings.EFFORTS, settings.Effort(48, 4, 0)))
    settings.cores = lambda: 1  # a second worker would take longer to load than the cases to run
