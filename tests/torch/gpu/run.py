"""Run the tests that need a GPU, and then the benchmark: `python tests/torch/gpu/run.py [ARGUMENTS]`.

This script needs torch, pytest, Hypothesis and shoal's dependencies, but neither the network nor an installed shoal.
With arguments, only the selected tests run, and the benchmark is skipped.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[3]
PYTEST_ARGUMENTS = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
NO_TESTS_SELECTED = 5  # pytest's exit code
CORES_PER_SUITE = 2
JOB_TEST_FILTERS = ("recovers and shared", "recovers and not shared", "peer_fails", "not (recovers or peer_fails)")


def write_entry_points(directory):
    """Write the metadata through which `import torch` finds shoal."""
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    metadata_directory = directory / f"shoal-{project['version']}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: shoal\nVersion: {project['version']}\n")
    sections = [f"[{group}]\nshoal = {entries['shoal']}\n" for group, entries in project["entry-points"].items()]
    (metadata_directory / "entry_points.txt").write_text("".join(sections))


def run_python(*arguments):
    """Run Python, print its output once it exits, and return its exit code."""
    command = [sys.executable, *arguments]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"$ python {' '.join(arguments)}\n{process.stdout}", flush=True)
    return process.returncode


def list_suites():
    """Return the pytest arguments of each process. `test_jobs.py` is split, since starting its jobs is slow."""
    job_suites = [["tests/torch/gpu/test_jobs.py", "-k", expression] for expression in JOB_TEST_FILTERS]
    files = sorted(
        path for path in (REPOSITORY_ROOT / "tests/torch/gpu").glob("test_*.py") if path.name != "test_jobs.py"
    )
    return job_suites + [[str(path.relative_to(REPOSITORY_ROOT))] for path in files]


def main():
    with tempfile.TemporaryDirectory() as directory:
        write_entry_points(Path(directory))
        paths = [str(REPOSITORY_ROOT / "src"), directory, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if run_python("-c", "import shoal, torch; assert torch.cuda.is_available(), 'no GPU'; shoal.init()"):
            return 1
        if sys.argv[1:]:
            return run_python(*PYTEST_ARGUMENTS, "tests/torch/gpu", *sys.argv[1:])
        with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // CORES_PER_SUITE)) as executor:
            exit_codes = list(executor.map(lambda suite: run_python(*PYTEST_ARGUMENTS, *suite), list_suites()))
        if set(exit_codes) - {0, NO_TESTS_SELECTED}:
            return 1
        return max(run_python("-m", "shoal", "run", "-n", rank_count, "-m", "benchmarks.gpu") for rank_count in "248")


if __name__ == "__main__":
    sys.exit(main())
