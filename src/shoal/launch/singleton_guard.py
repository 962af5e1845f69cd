"""Failing a job in which a real MPI library is about to initialize as a singleton: a world of one process.

`MPI_Init` connects to its process manager at an address from the environment, and falls back to a singleton if there is
none. So the ranks get the address of a socket of the launcher, and a connection from one of them reveals the call, in
any language and however the library was loaded. An mpirun or srun that a rank starts gives its own ranks variables
that take precedence, and a library that is only loaded never connects.
"""

import socket
from contextlib import ExitStack, suppress

from shoal.launch.environment import LOOPBACK_ADDRESS
from shoal.runtime import descriptors, mpi_libraries

REAL_MPI_ADVICE = "Start the job with `shoal run --real-mpi4py`, or with the mpirun of that MPI."
_REAL_MPI4PY_ADVICE = (
    "It imported the real mpi4py instead of shoal's. If PYTHONPATH was overwritten, or ignored as by `python -I`, "
    "append to it instead, or install shoal for that Python."
)


class SingletonError(RuntimeError):
    """A process of the job called `MPI_Init` without a launcher of its MPI."""


class SingletonGuard(ExitStack):
    """A context manager that owns the listening socket. `advice` is the last line of a `SingletonError`."""

    def __init__(self, advice: str = REAL_MPI_ADVICE) -> None:
        super().__init__()
        self._advice = advice
        descriptors.open_standard_descriptors()  # otherwise the socket could get descriptor 0 if stdin is closed
        self._listener = self.enter_context(socket.create_server((LOOPBACK_ADDRESS, 0)))
        self._listener.setblocking(False)

    def get_variables(self) -> dict[str, str]:
        """Return the environment variables that make each MPI implementation connect to the socket."""
        address = "{}:{}".format(*self._listener.getsockname())
        return {
            "PMI_PORT": address,  # MPICH and its derivatives
            "PMIX_SERVER_URI21": f"shoal.0;tcp4://{address}",  # Open MPI 5
            # A singleton of Open MPI 4 contacts no server, but it aborts and prints the name of this missing file.
            "OMPI_MCA_ess_singleton_server": f"file:shoal run stopped this MPI singleton. {self._advice}",
        }

    def check_connections(self) -> None:
        """Raise `SingletonError` if a descendant of this process has connected from `MPI_Init`. This does not block."""
        with suppress(BlockingIOError, ConnectionAbortedError):
            connection, peer_address = self._listener.accept()
            pid = _find_descendant_pid(peer_address)
            if pid and (call_text := mpi_libraries.describe_mpi_init(pid)):
                self.enter_context(connection)  # closing it would let the process continue as a singleton
                raise SingletonError(self._format_error(pid, call_text))
            connection.close()

    def _format_error(self, pid: int, call_text: str) -> str:
        lines = [f"process {pid} called {call_text}, so every rank would run alone as an MPI singleton", self._advice]
        has_real_mpi4py = any(path.parent.name == "mpi4py" for path in mpi_libraries.find_mpi_init_callers(pid))
        if has_real_mpi4py and self._advice == REAL_MPI_ADVICE:
            lines.insert(1, _REAL_MPI4PY_ADVICE)
        return "\n  ".join(lines)


def _find_descendant_pid(local_address: tuple[str, int]) -> int | None:
    """Return the descendant that owns the TCP socket at `local_address`. Any local process can reach the port."""
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(connection.laddr == local_address for connection in process.net_connections("tcp4")):
                return process.pid
    return None
