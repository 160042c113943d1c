"""Runs a program where the gateway is all that it can reach.

On Linux the program gets a network namespace with only loopback. The gateway's port there is
relayed, through a Unix socket, to the same port outside. Other systems have no such namespace, so
the program runs as it is.
"""

import contextlib
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading

_UNSHARE = ["unshare", "--map-root-user", "--net"]


@contextlib.contextmanager
def confined_to(port):
    """Gives the words to put before a command."""
    if sys.platform != "linux":
        yield []
        return
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    assert trial.returncode == 0, f"Agents are tested in a user namespace, which is refused: {trial.stderr}"
    with tempfile.TemporaryDirectory() as folder:
        door = f"{folder}/door"
        with _relay(socketserver.ThreadingUnixStreamServer, door, socket.AF_INET, ("127.0.0.1", port)):
            yield [*_UNSHARE, sys.executable, "-I", __file__, door, str(port)]


@contextlib.contextmanager
def _relay(server_class, address, family, destination):
    def connect(client, *_):
        with socket.socket(family) as onward:
            onward.connect(destination)
            back = threading.Thread(target=_copy, args=(onward, client), daemon=True)
            back.start()
            _copy(client, onward)
            back.join()

    with server_class(address, connect) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65_536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _run_inside(door, port, *command):
    subprocess.run(["ip", "link", "set", "lo", "up"], env={"PATH": "/usr/sbin:/sbin:/usr/bin"}, check=True)
    with _relay(socketserver.ThreadingTCPServer, ("127.0.0.1", int(port)), socket.AF_UNIX, door):
        return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(_run_inside(*sys.argv[1:]))
