"""`python -m benchmarks.cpp`: build `all_reduce.cpp`, and run it on 2 ranks."""

import subprocess
import sys
import tempfile
from pathlib import Path

from shoal.cpp.toolchain import find_cmake_prefix

with tempfile.TemporaryDirectory() as build_directory:
    settings = [f"-DCMAKE_PREFIX_PATH={find_cmake_prefix()}", "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run(
        ["cmake", "-S", Path(__file__).parent, "-B", build_directory, *settings], stdout=sys.stderr, check=True
    )
    subprocess.run(["cmake", "--build", build_directory], stdout=sys.stderr, check=True)
    sys.exit(subprocess.call([sys.executable, "-m", "shoal", "run", "-n", "2", Path(build_directory, "all_reduce")]))
