"""An HTTP proxy on loopback. Whatever host it is asked for, it leads only to the one ChatServer behind it."""

import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "teacher.test"


def write_certificate(folder):
    """For HOST. The one file holds the key too."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={HOST}".split()
    command += ["-addext", f"subjectAltName=DNS:{HOST}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    certificate.write_text(certificate.read_text() + key.read_text())
    return certificate


def _copy(source, target):
    try:
        while data := source.recv(1 << 16):
            target.sendall(data)
    except OSError:
        pass


class ProxyServer:
    """`seen` has the headers of each CONNECT, which is all that a proxy can read. It ends TLS for the server."""

    def __init__(self, server, certificate, status=200):
        self.seen = seen = []
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)

        class Handler(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                seen.append({name.lower(): value for name, value in self.headers.items()})
                self.send_response(status)
                self.end_headers()
                if status != 200:
                    return
                with (
                    context.wrap_socket(self.connection, server_side=True) as client,
                    socket.create_connection(("127.0.0.1", server.port)) as upstream,
                ):
                    threading.Thread(target=_copy, args=(upstream, client), daemon=True).start()
                    _copy(client, upstream)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
