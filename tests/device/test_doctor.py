import shutil
from importlib import metadata

import pytest

from qexport.device import doctor
from qexport.device.verdicts import judge_qnn
from qexport.host import memory, sdk

from support.inprocess import run


@pytest.fixture
def own_sdk(tmp_path, monkeypatch):
    """The empty library folder of an SDK that QNN_SDK_ROOT names."""
    folder = tmp_path / sdk.SDK_LAYOUT
    folder.mkdir(parents=True)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    return folder


def checks_by_name():
    return {check.name: check for check in doctor()}


def test_names_missing_libraries(own_sdk, capsys):
    result = run(capsys, "doctor")
    assert result.code == 1
    assert "is missing. Point QNN_SDK_ROOT" in result.words and "Not tried" in result.words


def test_names_libraries_of_different_versions(own_sdk):
    (own_sdk / "libQnnHtp.so").write_text("v2.51.0.260101120000")
    (own_sdk / "libQnnSystem.so").write_text("v2.37.0.250101120000")
    check = checks_by_name()["QNN libraries"]
    assert check.status == "failed" and "libQnnSystem.so is 2.37.0" in check.detail


@pytest.mark.slow
def test_names_another_version_and_libraries_that_do_not_load(own_sdk):
    for name in sdk.LIBRARIES:
        (own_sdk / name).write_text("v2.47.0.260101120000")
    checks = checks_by_name()
    assert "2.47.0" in checks["QNN libraries"].detail and "built for 2.51" in checks["QNN libraries"].detail
    assert checks["Compiler"].status == "failed" and "libQnnSystem.so" in checks["Compiler"].detail
    assert "QNN_SDK_ROOT" in checks["Compiler"].fix


def test_an_sdk_that_is_too_old_fails(own_sdk):
    for name in sdk.LIBRARIES:
        (own_sdk / name).write_text("v2.37.0.250101120000")
    check = checks_by_name()["QNN libraries"]
    assert check.status == "failed" and "2.37.0 is too old" in check.detail


@pytest.mark.parametrize(("runtime", "advised"), [("2.37", False), ("2.46.0", False), ("2.47", True)])
def test_an_older_sdk_is_advised_only_if_it_would_be_taken(runtime, advised):
    assert ("QNN_SDK_ROOT" in judge_qnn("2.51.0", runtime).fix) == advised


def test_memory_is_the_containers(own_sdk, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("200000000\n")
    monkeypatch.setattr(memory, "LIMIT_FILES", [tmp_path / "memory.max"])
    check = checks_by_name()["Memory"]
    assert (check.status, check.detail) == ("warning", "200.0 MB free of 200.0 MB")


def test_names_a_package_of_the_wrong_version(tmp_path, monkeypatch):
    record = tmp_path / "torchao-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: torchao\nVersion: 0.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("torchao") == "0.1.0"
    check = checks_by_name()["Packages"]
    assert check.status == "failed" and "torchao is 0.1.0" in check.detail and "pip install 'torchao" in check.fix


def test_a_missing_adb_is_only_a_warning(own_sdk, monkeypatch):
    monkeypatch.setenv("PATH", str(own_sdk))
    assert shutil.which("adb") is None
    check = checks_by_name()["adb"]
    assert check.status == "warning" and "platform tools" in check.fix
