"""A Git server on loopback for the folder `forge`: HTTPS that wants a token, and SSH that wants a key."""

import base64
import os
import shlex
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import paramiko

TOKEN = "a-token-of-the-forge"
ROOT = os.path.abspath("forge")


class Backend(BaseHTTPRequestHandler):
    def do_GET(self):
        if not base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).endswith(f":{TOKEN}".encode()):
            return self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n")
        path, _, query = self.path.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": ROOT,
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = subprocess.run(["git", "http-backend"], check=False, input=body, env=os.environ | variables, capture_output=True).stdout
        length = len(answer.partition(b"\r\n\r\n")[2])
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n" % length + answer)

    do_POST = do_GET


class Shell(paramiko.ServerInterface):
    def __init__(self, key):
        self.key = key

    def get_allowed_auths(self, user):
        return "publickey"

    def check_auth_publickey(self, user, key):
        return paramiko.AUTH_SUCCESSFUL if key == self.key else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel, command):
        repo = ROOT + shlex.split(command.decode())[1]
        git = subprocess.Popen(["git", "upload-pack", repo], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

        def ask():
            while data := channel.recv(65536):
                git.stdin.write(data)
            git.stdin.close()

        def answer():
            while data := git.stdout.read(65536):
                channel.sendall(data)
            channel.send_exit_status(git.wait())
            channel.close()

        in_background(ask)
        in_background(answer)
        return True


def in_background(work):
    threading.Thread(target=work, daemon=True).start()


def serve_https():
    server, context = ThreadingHTTPServer(("127.0.0.1", 0), Backend), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("forge.crt", "forge.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    in_background(server.serve_forever)
    return f"https://127.0.0.1:{server.server_port}"


def serve_ssh(key_file):
    key, own, listener = paramiko.ECDSAKey.generate(), paramiko.ECDSAKey.generate(), socket.create_server(("127.0.0.1", 0))
    key.write_private_key_file(key_file)

    def accept():
        while True:
            transport = paramiko.Transport(listener.accept()[0])
            transport.add_server_key(own)
            # With an event it does not wait, so a client that hangs up early does not end this loop.
            transport.start_server(threading.Event(), Shell(key))

    in_background(accept)
    return f"ssh://git@127.0.0.1:{listener.getsockname()[1]}"
