"""A real Memcached on loopback: `with Memcached() as server: open_store(server.url)`."""

import os
import socket

from tests.support.processes import Process, free_port, program


class Memcached(Process):
    def __init__(self, *options):
        port = free_port()
        as_user = ["-u", "nobody"] if os.geteuid() == 0 else []
        command = [program("memcached"), "-l", "127.0.0.1", "-p", port, "-U", 0, *as_user, *options]
        super().__init__(command, port)
        self.url = f"memcached://127.0.0.1:{port}"

    def stop(self):
        # It has nothing to save, and takes a second to notice a polite request.
        self.kill()

    def ask(self, command):
        """Return the server's whole answer to a text command."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection:
            connection.sendall(command.encode() + b"\r\nmn\r\n")
            answer = b""
            while not answer.endswith(b"MN\r\n"):
                chunk = connection.recv(65536)
                assert chunk, "the server hung up"
                answer += chunk
        return answer.removesuffix(b"MN\r\n").decode("latin-1")

    def stat(self, name):
        return int(self.ask("stats").partition(f"STAT {name} ")[2].split()[0])
