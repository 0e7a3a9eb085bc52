"""Downloads, from a server on the loopback interface."""

import io
import tempfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from schur_triton.io.cache import get_cache_directory
from tests.train.tiny_data import snapshot, write_ogb, write_tu, write_zinc
from train.data import download, load
from train.data.benchmarks.ogb_sets import read_ogb_metadata
from train.errors import UserError

HTML = b"<!DOCTYPE html><html>Sign in</html>\n"
ARCHIVES = {"hiv": "hiv.zip", "zinc": "ZINC/molecules.zip", "mutag": "MUTAG.zip"}
DIRECTORIES = {"hiv": "ogbg_molhiv", "zinc": "ZINC/raw", "mutag": "MUTAG/raw"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.on_request()
        content = self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + self.server.withheld_bytes))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def create_zip(directory, name, pattern):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in directory.rglob(pattern):
            archive.write(path, name / path.relative_to(directory))
    return content.getvalue()


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves tiny copies of ZINC, molhiv and MUTAG in place of the published ones."""
    zinc, hiv = write_zinc(tmp_path / "published"), write_ogb(tmp_path / "published")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in zinc.glob("*.index")}
        server.files["molecules.zip"] = create_zip(zinc, "molecules", "*.pickle")
        server.files["hiv.zip"] = create_zip(hiv, "hiv", "*.gz")
        server.files["MUTAG.zip"] = create_zip(write_tu(tmp_path / "published"), "MUTAG", "*.txt")
        server.requests, server.withheld_bytes, server.on_request = [], 0, lambda: None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("train.data.benchmarks.zinc.URL", f"{url}/molecules.zip")
        monkeypatch.setattr("train.data.benchmarks.zinc.INDEX_URL", url + "/{}.index")
        monkeypatch.setattr("train.data.benchmarks.tu.URL", url)
        monkeypatch.setitem(read_ogb_metadata()["ogbg-molhiv"], "url", f"{url}/hiv.zip")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def deny_writes(monkeypatch, *directories):
    """Simulates read-only directories, since permissions do not apply to the superuser."""
    mkdtemp = tempfile.mkdtemp

    def guarded_mkdtemp(suffix, prefix, dir):
        if dir in directories:
            raise PermissionError(13, "Permission denied")
        return mkdtemp(suffix, prefix, dir)

    monkeypatch.setattr(tempfile, "mkdtemp", guarded_mkdtemp)


def assert_fails_cleanly(name, root, local_copy, reason):
    with pytest.raises(UserError, match=reason) as raised:
        load(name, root)
    assert f"at {root / local_copy}," in str(raised.value)
    assert "\n" not in str(raised.value)
    assert not list(root.iterdir())
    assert not get_cache_directory().exists()


@pytest.mark.parametrize("name", ARCHIVES)
def test_missing_dataset_is_downloaded_once_without_output(server, root, name, capfd):
    assert len(load(name, root).graphs) == 16
    assert [path.name for path in root.iterdir()] == [Path(DIRECTORIES[name]).parts[0]]
    server.requests.clear()
    load(name, root)
    assert not server.requests
    assert capfd.readouterr() == ("", "")


def test_unlisted_tu_dataset_is_downloaded_with_prefix(server, root, tmp_path):
    published = write_tu(tmp_path / "published", "Other-1", tables=["node_labels"])
    server.files["Other-1.zip"] = create_zip(published, "Other-1", "*.txt")
    with pytest.raises(UserError, match="tu:NAME"):
        load("Other-1", root)
    assert load("tu:Other-1", root).vertex_types == (5,)
    assert load("other-1", root).name == "Other-1"
    assert server.requests == ["/Other-1.zip"]


def test_default_root_is_in_the_cache():
    load("hiv")
    assert (get_cache_directory() / "data/ogbg_molhiv/raw/edge.csv.gz").is_file()


@pytest.mark.parametrize("name", ARCHIVES)
def test_empty_directory_triggers_download(root, name):
    (root / DIRECTORIES[name]).mkdir(parents=True)
    assert len(load(name, root).graphs) == 16


def test_nonempty_directory_is_not_overwritten(server, root):
    (root / "ogbg_molhiv").mkdir()
    (root / "ogbg_molhiv/notes.txt").write_text("mine")
    before = snapshot(root)
    with pytest.raises(UserError, match="is missing"):
        load("hiv", root)
    assert snapshot(root) == before and not server.requests


def test_read_only_root_falls_back_to_cache(server, root, monkeypatch):
    deny_writes(monkeypatch, root)
    for _ in range(2):
        assert len(load("hiv", root).graphs) == 16
    assert server.requests == ["/hiv.zip"]
    assert (get_cache_directory() / "data/ogbg_molhiv").is_dir() and not list(root.iterdir())


def test_read_only_root_and_cache_raise(root, monkeypatch):
    deny_writes(monkeypatch, root, get_cache_directory() / "data")
    with pytest.raises(UserError, match=r"Permission denied.*SCHUR_CACHE"):
        load("hiv", root)


@pytest.mark.parametrize("corruption", ["truncated", "html", "other content", "absent"])
@pytest.mark.parametrize("name", ARCHIVES)
def test_invalid_archive_raises(server, root, tmp_path, name, corruption):
    file = Path(ARCHIVES[name])
    server.files[file.name], reason = {
        "truncated": (server.files[file.name][:1000], "not a zip file"),
        "html": (HTML, "not a zip file"),
        "other content": (create_zip(tmp_path / "published", file.stem, "*.index"), "holds no"),
        "absent": (None, "404"),
    }[corruption]
    assert_fails_cleanly(name, root, file, reason)


def test_html_response_for_last_index_file_raises(server, root):
    server.files["test.index"] = HTML
    assert_fails_cleanly("zinc", root, "ZINC/test.index", "molecule indices")


def test_truncated_transfer_raises(server, root):
    server.withheld_bytes = 10
    assert_fails_cleanly("hiv", root, "hiv.zip", "stopped after")


def test_refused_connection_raises(server, root):
    server.shutdown()
    server.server_close()
    assert_fails_cleanly("hiv", root, "hiv.zip", "refused")


def test_unresponsive_server_times_out(server, root, monkeypatch):
    server.shutdown()  # The socket still listens.
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    assert_fails_cleanly("hiv", root, "hiv.zip", "timed out")


def test_concurrent_download_is_reused(server, root):
    server.on_request = lambda: write_ogb(root, sizes=(1, 1, 1))
    assert len(load("hiv", root).graphs) == 3
    assert [path.name for path in root.iterdir()] == ["ogbg_molhiv"]


@pytest.mark.parametrize(
    ("name", "copies"),
    [
        ("hiv", ["hiv.zip"]),
        ("zinc", ["ZINC/molecules.zip", "ZINC/train.index", "ZINC/val.index", "ZINC/test.index"]),
    ],
)
def test_local_copies_need_no_network(server, root, name, copies):
    paths = [root / copy for copy in copies]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(server.files[path.name])
    assert len(load(name, root).graphs) == 16
    assert not server.requests and all(path.is_file() for path in paths)


def test_invalid_local_copy_is_reported_and_not_deleted(root):
    (root / "hiv.zip").write_bytes(HTML)
    with pytest.raises(UserError, match=r"Could not unpack .*hiv\.zip"):
        load("hiv", root)
    assert [path.read_bytes() for path in root.iterdir()] == [HTML]
