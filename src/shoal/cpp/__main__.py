"""`python -m shoal.cpp MODULE ARGV0 ARGUMENT...`, which is the command that `launcher/launcher.cpp` executes."""

import sys

from shoal.cpp.program import run_program

run_program(module_path=sys.argv[1], arguments=sys.argv[2:])
