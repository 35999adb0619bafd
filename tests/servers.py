"""A pytest plug-in whose fixtures start PostgreSQL and MinIO on loopback.

`make servers` installs both. A test skips if its server is neither there nor on PATH.
"""

import os
import secrets
import shutil
import socket
import stat
import subprocess
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

INSTALLED_PROGRAMS = Path(__file__).parents[1] / ".venv-servers" / "bin"
HOST = "127.0.0.1"
START_TIMEOUT_SECONDS, STOP_TIMEOUT_SECONDS = 60, 20


def find_program(name):
    if path := shutil.which(name, path=INSTALLED_PROGRAMS) or shutil.which(name):
        return Path(path).resolve()
    return pytest.skip(f"{name} is not installed: run `make test-all`")


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(command, is_ready, **popen_options):
    """Runs `command` during the block, which is entered once `is_ready()` is true."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, **popen_options) as process,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield
        finally:
            process.terminate()  # not SIGINT, which the children of a background job ignore
            try:
                process.wait(STOP_TIMEOUT_SECONDS)
            finally:
                process.kill()


def run_sql(url, statement):
    """Commits `statement` to the PostgreSQL database at `url`, and returns its rows, if any."""
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        if statement.startswith("SELECT"):
            return cursor.execute(statement).fetchall()
        return cursor.executescript(statement)


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of a server, with the superuser's password and without a database name."""
    programs, port, password = find_program("initdb").parent, find_free_port(), secrets.token_hex()
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # accessible to another user
        directory = Path(name)
        options, launcher = {"cwd": directory}, []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            if all(parent.stat().st_mode & stat.S_IXOTH for parent in programs.parents):
                options["user"] = "nobody"
                shutil.chown(directory, "nobody")
            else:  # as below /root: keep root's files, under another id in a user namespace
                launcher = ["unshare", "--map-user=1000"]
        initdb = [programs / "initdb", "--pgdata=data", "--username=shop", "--pwfile=password"]
        initdb += ["--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"]
        (directory / "password").write_text(password)
        (directory / "password").chmod(0o644)
        subprocess.run(launcher + initdb, check=True, stdout=subprocess.DEVNULL, **options)

        def is_ready():
            command = [programs / "pg_isready", "--quiet", f"--host={HOST}", f"--port={port}"]
            return subprocess.run(command).returncode == 0

        postgres = [programs / "postgres", "-D", "data", f"--listen_addresses={HOST}"]
        postgres += [f"--port={port}", "--unix_socket_directories=", "--fsync=off"]
        postgres += ["--client_min_messages=warning"]
        with run_server(launcher + postgres, is_ready, **options):
            yield f"postgresql://shop:{password}@{HOST}:{port}"


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of an empty database. It has a password."""
    url = f"{postgres_server}/postgres"  # a database for each test would copy hundreds of files
    for (name,) in run_sql(
        url, "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_|^information'"
    ):
        run_sql(url, f'DROP SCHEMA "{name}" CASCADE')
    run_sql(url, "CREATE SCHEMA public")
    return url


@pytest.fixture(scope="session")
def minio_environment(tmp_path_factory):
    """The environment variables that point an S3 client at a server, and at nothing else."""
    port, secret = find_free_port(), secrets.token_hex(16)
    directory = tmp_path_factory.mktemp("minio")
    command = [find_program("minio"), "server", f"--address={HOST}:{port}", directory / "data"]
    environment = {"MINIO_ROOT_USER": "shop-key", "MINIO_ROOT_PASSWORD": secret}
    environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(directory)}

    def is_ready():
        connection = HTTPConnection(HOST, port, timeout=START_TIMEOUT_SECONDS)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False
        finally:
            connection.close()

    with run_server(command, is_ready, env=environment | {"PATH": os.environ["PATH"]}):
        yield {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
            "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "shop-key",
            "AWS_SECRET_ACCESS_KEY": secret,
        }


@pytest.fixture
def s3_bucket(minio_environment, monkeypatch):
    """An empty bucket as a `pyarrow.fs.SubTreeFileSystem`. The environment points at its server."""
    for name, value in minio_environment.items():
        monkeypatch.setenv(name, value)
    from pyarrow import fs

    filesystem = fs.S3FileSystem(
        access_key=minio_environment["AWS_ACCESS_KEY_ID"],
        secret_key=minio_environment["AWS_SECRET_ACCESS_KEY"],
        endpoint_override=minio_environment["AWS_ENDPOINT_URL"],
        region=minio_environment["AWS_REGION"],
        allow_bucket_creation=True,
    )
    name = f"shop-{secrets.token_hex(4)}"
    filesystem.create_dir(name)
    return fs.SubTreeFileSystem(name, filesystem)
