"""`python -m tests.simulator COMMAND...` runs a command whose Python processes have a GPU."""

import os
import sys

from tests import simulator

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.simulator COMMAND...")
if reason := simulator.start():
    sys.exit(f"No simulated GPU: {reason}")
try:
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as error:
    sys.exit(f"Cannot run {sys.argv[1]}: {error.strerror}")
