import os
import subprocess
import sys
import time

import pytest

from shoal.transport.system import processes


def test_a_process_has_exited_both_before_and_after_it_is_reaped():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert not processes.has_exited(child.pid)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert processes.has_exited(child.pid)
    assert processes.has_exited(child.pid)


def test_a_live_process_is_not_looked_up_in_the_proc_of_another_namespace():
    unshare_command = ["unshare", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*unshare_command, "true"], capture_output=True).returncode:
        pytest.skip("pid namespaces cannot be created here")
    # The child's pid is 2, which in the parent namespace is unused or a kernel thread with no memory.
    program = "from shoal.transport.system.processes import *; assert os.getpid() == 2 and not has_exited(2)"
    subprocess.run([*unshare_command, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", program], check=True)


def test_read_start_time_returns_the_creation_time_of_the_calling_process():
    earliest_time = time.clock_gettime(time.CLOCK_BOOTTIME)
    output = subprocess.check_output(
        [sys.executable, "-c", f"from {processes.__name__} import *; print(read_start_time())"]
    )
    assert earliest_time - 0.02 <= float(output) <= time.clock_gettime(time.CLOCK_BOOTTIME)
