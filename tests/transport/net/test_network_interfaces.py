import errno
import os
import socket

from shoal.transport.net.network_interfaces import probe_listeners


def test_probe_listeners_returns_a_reason_only_for_the_port_that_is_not_listening():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        reasons = probe_listeners([bound_socket.getsockname(), listener.getsockname()], timeout_seconds=30)
    assert reasons == [os.strerror(errno.ECONNREFUSED), None]
