"""Loading an engine, tested on a tiny wheel that pip finds in a folder."""

import importlib.util
import os
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from oracle.declare import Unsupported, UsageError
from oracle.runtimes import releases

(LIBRARY,) = releases.ENGINES["vllm"].libraries
SOURCES = {
    "vllm/__init__.py": "import a_missing_dependency",
    "vllm/ops/__init__.py": "",
    "vllm/ops/helper.py": "ONE = 1",
    "vllm/ops/kernel.py": (
        "from vllm.envs import TEN\nfrom vllm.ops.helper import ONE\nrun = lambda: TEN + ONE"
    ),
    "vllm/envs.py": "TEN = 20",
    "vllm/_C.so": "",
    f"vllm/{LIBRARY}": "a library",
}
LOAD = """
from oracle.runtimes import releases
{first}
release = releases.load("vllm", {{"vllm.envs": {{"TEN": 10}}}})
print(release.version, release.function("run", "vllm.moved", "vllm.ops.kernel")())
"""
needs_pip = pytest.mark.skipif(importlib.util.find_spec("pip") is None, reason="needs pip")


def build_wheel(folder, name, files):
    folder.mkdir(exist_ok=True)
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.0.1\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{name}-0.0.1-py3-none-any.whl", "w") as archive:
        for file, text in metadata.items():
            archive.writestr(f"{name}-0.0.1.dist-info/{file}", text)
        for file, text in files.items():
            archive.writestr(file, text)
    return path


@pytest.fixture(autouse=True)
def wheel(tmp_path, monkeypatch):
    path = build_wheel(tmp_path / "wheels", "vllm", SOURCES)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(path.parent))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("ORACLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(releases, "_requested", {})
    return path


@pytest.fixture
def installed(wheel, tmp_path):
    """The wheel, unpacked beside the script, where Python finds it."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "vllm"


@needs_pip
def test_a_release_is_fetched_once_and_its_kernel_files_load_alone(python, wheel):
    with ThreadPoolExecutor(3) as workers:
        list(workers.map(lambda _: releases.request("vllm", "0.0.1"), range(3)))
    folder = releases.cache_folder() / "releases"
    assert sorted(each.name for each in folder.iterdir()) == ["vllm-0.0.1", "vllm.lock"]
    assert list(folder.rglob("*.so")) == [folder / "vllm-0.0.1" / "vllm" / LIBRARY]
    wheel.unlink()
    assert python(LOAD.format(first='releases.request("vllm", "0.0.1")')) == "0.0.1 11"


def test_an_environment_without_pip_uses_pythons_own_or_says_what_to_add(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with monkeypatch.context() as patch:
        patch.setattr(sysconfig, "get_config_var", lambda name: str(tmp_path))
        with pytest.raises(UsageError, match=r"needs pip.*uv pip install"):
            releases.request("vllm", "0.0.1")
    pytest.importorskip("ensurepip")
    releases.request("vllm", "0.0.1")
    assert releases.load("vllm").has("vllm.ops.kernel")


def test_an_installed_engine_is_used_as_it_is(python, installed):
    (installed / "__init__.py").write_text("")
    assert python(LOAD.format(first="")) == "0.0.1 21"
    assert not releases.cache_folder().exists()


def test_an_engine_that_lacks_its_dependencies_is_loaded_alone(python, installed):
    assert python(LOAD.format(first="")) == "0.0.1 11"


def test_a_missing_engine_names_the_remedy_and_is_not_downloaded(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"not installed.*--target vllm@"):
        releases.load("vllm", {})
    assert not releases.cache_folder().exists()


@pytest.mark.parametrize("version", [pytest.param("9.9", marks=needs_pip), "../x", "", "latest"])
def test_an_unknown_version_names_the_tested_ones(version):
    with pytest.raises(UsageError, match=", ".join(releases.TESTED["vllm"])):
        releases.request("vllm", version)
    assert not list(releases.cache_folder().glob("releases/*-*"))


def test_a_moved_entry_point_names_the_tested_versions(installed):
    release = releases.Release("vllm", "0.0.1", installed, {}, alone=True)
    with pytest.raises(UsageError, match=r"run from vllm 0\.0\.1.*vllm\.moved.*tested version"):
        release.function("run", "vllm.moved")


def test_a_moved_entry_point_refuses_its_own_calls_only(installed):
    moved = releases.Release("vllm", "0.0.1", installed, {}, alone=True).entry("run", "vllm.moved")
    with pytest.raises(Unsupported, match=r"vllm\.moved.*tested version"):
        moved()


@pytest.mark.parametrize(
    ("version", "left_out"),
    [("0.9.2", True), ("0.100.0", False), ("0.1.dev7", False), ("unknown", False)],
)
def test_only_an_old_release_may_lack_a_kernel(installed, version, left_out):
    release = releases.Release("vllm", version, installed, {}, alone=True)
    assert release.predates("walk", "vllm.ops.kernel") == left_out
    assert not release.predates("run", "vllm.ops.kernel")


@needs_pip
def test_a_cache_of_python_files_alone_fetches_a_library_when_it_is_needed():
    (releases.cache_folder() / "releases" / "vllm-0.0.1" / "vllm").mkdir(parents=True)
    releases.request("vllm", "0.0.1")
    assert not list(releases.cache_folder().rglob("*.so"))
    assert releases.load("vllm").library(LIBRARY).read_text() == "a library"


@needs_pip
def test_an_engine_that_needs_its_whole_wheel_is_imported_as_usual(python, wheel):
    files = {"openvino/__init__.py": "READY = True", "openvino/libs/plugin.so": "a plugin"}
    build_wheel(wheel.parent, "openvino", files)
    script = """
        from oracle.runtimes import releases
        releases.request("openvino", "0.0.1")
        import openvino
        release = releases.load("openvino")
        print(openvino.READY, release.version, release.library("libs/plugin.so").read_text())
    """
    assert python(script) == "True 0.0.1 a plugin"


@pytest.mark.parametrize("engine", ["torch", "ipex"])
def test_an_engine_that_is_tied_to_torch_needs_its_own_environment(engine):
    with pytest.raises(UsageError, match=r"cannot be named by version.*--python"):
        releases.request(engine, "2.8.0")


def test_only_engines_have_releases():
    with pytest.raises(UsageError, match="triton has no releases"):
        releases.request("triton", "3.6.0")


def test_an_unusable_cache_names_the_setting(wheel, monkeypatch):
    monkeypatch.setenv("ORACLE_CACHE", str(wheel))
    with pytest.raises(UsageError, match="ORACLE_CACHE"):
        releases.request("vllm", "0.0.1")
