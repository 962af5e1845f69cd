"""Exit with an error unless the pinned dependencies have wheels for this interpreter.

The Makefile runs this before it installs anything, so the syntax must be valid from Python 3.6 on.
"""

import platform
import sys
import sysconfig

OLDEST_VERSION = (3, 12)
NEWEST_VERSION = (3, 15)

implementation = platform.python_implementation()
is_free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
is_supported_version = OLDEST_VERSION <= sys.version_info[:2] <= NEWEST_VERSION

if implementation != "CPython" or is_free_threaded or not is_supported_version:
    message = "Unsupported Python: {} is {} {}{}, and shoal needs CPython {}.{} to {}.{} with the GIL.\n".format(
        sys.executable,
        implementation,
        platform.python_version(),
        " (free-threaded)" if is_free_threaded else "",
        *OLDEST_VERSION + NEWEST_VERSION,
    )
    if sys.prefix != sys.base_prefix:
        message += f"If make created the virtual environment {sys.prefix}, delete it.\n"
    sys.exit(message + "Choose another interpreter, as in: make demo PYTHON=python{}.{}".format(*NEWEST_VERSION))
