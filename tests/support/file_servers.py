"""Real FTP and SFTP servers on loopback, each serving one folder."""

import contextlib
import logging
import os
import socket
import threading


@contextlib.contextmanager
def ftp_server(root):
    """Gives the folder's URL and the options for it."""
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    Handler.authorizer.add_user("user", "secret", str(root), perm="elradfmw")
    server = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield f"ftp://user:secret@127.0.0.1:{server.address[1]}", {}
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def sftp_server(root):
    import paramiko

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, username, password):
            return paramiko.AUTH_SUCCESSFUL if password == "secret" else paramiko.AUTH_FAILED

        def check_channel_request(self, kind, number):
            return paramiko.OPEN_SUCCEEDED

    def answering(action):
        def method(self, path, *arguments):
            try:
                return action(f"{root}/{path}", *arguments) or paramiko.SFTP_OK
            except OSError as error:
                return paramiko.SFTPServer.convert_errno(error.errno)

        return method

    def status(path):
        return paramiko.SFTPAttributes.from_stat(os.stat(path), os.path.basename(path))

    def opened(path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        mode = "wb" if flags & os.O_WRONLY else "rb"
        handle.readfile = handle.writefile = os.fdopen(os.open(path, flags, 0o666), mode)
        return handle

    class Folder(paramiko.SFTPServerInterface):
        stat = lstat = answering(status)
        open = answering(opened)
        remove = answering(os.unlink)
        mkdir = answering(lambda path, attributes: os.mkdir(path))
        posix_rename = answering(lambda old, new: os.replace(old, f"{root}/{new}"))

        def list_folder(self, path):
            return [status(entry.path) for entry in os.scandir(f"{root}/{path}")]

    key, transports = paramiko.ECDSAKey.generate(), []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transport = paramiko.Transport(client)
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Folder)
                transport.start_server(threading.Event(), Login())
                transports.append(transport)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        options = {"allow_agent": False, "look_for_keys": False}
        try:
            yield f"sftp://user:secret@127.0.0.1:{listener.getsockname()[1]}", options
        finally:
            for transport in transports:
                transport.close()
