import gc
import json
import os
import shutil
import signal
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from hypothesis import settings

import gpro_data
from gpro_data.cli.main import run
from support.chat_server import ChatServer
from support.datasets import digit_rows, write_jsonl
from support.grader_bugs import raise_grader_bugs
from support.quick_setup import share_ssl_context, shared_duckdb_engine

# Before torch is imported: the test processes share the cores, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests look inside the model, so it runs in their own process, whatever GPUs or vLLM the machine has.
os.environ |= {"GPRO_ENGINE": "builtin", "GPRO_WORKERS": "1"}

# A shell starts background jobs with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# With torch and transformers loaded, collecting at Python's usual rate takes a third of an import.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


SLOWEST_FILES = ["test_cli", "test_distributed", "test_servers", "test_invariants", "test_train", "test_ray_cluster"]


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no process is left to finish one alone."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST_FILES)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the developer's keys, workspace or caches, or reaches the hub for data."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache" / "assets"))
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache" / "datasets")
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "GPRO_SERVER_API_KEY", "GPRO_WORKSPACE", "GPRO_DTYPE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def quick_setup(monkeypatch, request):
    """The tests of storage and of the released formats, and every subprocess, connect exactly as users do."""
    share_ssl_context(monkeypatch)
    as_users_do = request.path.stem in ("test_store", "test_reading", "test_released")
    with nullcontext() if as_users_do else shared_duckdb_engine(monkeypatch):
        yield


@pytest.fixture(autouse=True)
def loud_grader(monkeypatch):
    raise_grader_bugs(monkeypatch)


@pytest.fixture
def float32(monkeypatch):
    """Rounds finely enough to compare runs that batch differently, and is quicker for a tiny model."""
    monkeypatch.setenv("GPRO_DTYPE", "float32")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return call


@pytest.fixture
def query():
    from gpro_data.reporting.queries import sql_rows

    return lambda text, workspace=None: sql_rows(text, workspace=workspace)[1]


@pytest.fixture
def serve():
    servers = []

    def start(respond, **options):
        servers.append(ChatServer(respond, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    from support.tiny_models import save_guessing_student

    return save_guessing_student(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="session")
def _mined_once(tmp_path_factory, student):
    folder = tmp_path_factory.mktemp("mined")
    data = write_jsonl(folder / "digits.jsonl", digit_rows(folder, 32))
    gpro_data.mine(student, data, prompt="plain", max_new_tokens=48, workspace=folder / "gpro-run")
    return folder


@pytest.fixture
def mined(_mined_once, tmp_path):
    """The default workspace, with 32 rows mined."""
    return shutil.copytree(_mined_once / "gpro-run", tmp_path / "gpro-run")


@pytest.fixture(scope="session")
def curriculum(_mined_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("curriculum")
    workspace = shutil.copytree(_mined_once / "gpro-run", folder / "gpro-run")
    gpro_data.attribute("probe", workspace=workspace)
    return gpro_data.build_curriculum(
        24, formats=["trl"], workspace=workspace, out=workspace / "curricula" / "rows"
    ).folder


@pytest.fixture
def impatient(monkeypatch):
    """Retries and polls at once."""
    from gpro_data.remote import client

    quick = client.RetryPolicy(first_delay=0.01, longest_delay=0.05, outage_seconds=2)
    monkeypatch.setattr(client, "RetryPolicy", lambda: quick)
    for name in ("FIRST_POLL_SECONDS", "LISTING_DELAY_SECONDS"):
        monkeypatch.setattr(f"gpro_data.attribution.teachers.batch_api.{name}", 0.001)


@pytest.fixture
def openai_at(serve, monkeypatch, impatient):
    """Make a FakeOpenAI the endpoint behind OPENAI_API_KEY."""
    from support.openai_server import KEY, FakeOpenAI

    fakes = []

    def start(**options):
        fakes.append(fake := FakeOpenAI(**options))
        fake.server = serve(fake)
        monkeypatch.setenv("OPENAI_BASE_URL", fake.server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        return fake

    yield start
    assert [fake.violations for fake in fakes] == [[]] * len(fakes)
