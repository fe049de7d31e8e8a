import io
import os

import pytest

from conformance import Storage, UsageError
from tests.planted.storages import Config, Local

pytest.importorskip("torch_checkpointing")


class Terse(Local):
    """Correct in every way that the interface leaves open."""

    def stream_read(self, path, read_args=None):
        return ShortReads(path)

    def rename(self, source, target, **options):
        if target.is_dir():
            raise IsADirectoryError(target)
        super().rename(source, target, **options)

    def ls(self, path):
        return sorted(super().ls(path), reverse=True)


class ShortReads(io.FileIO):
    def read(self, size=-1):
        return super().read(min(size, 30_000))

    def readinto(self, buffer):
        return super().readinto(memoryview(buffer)[:30_000])


terse = Storage(name="terse", config=lambda at: Config(Terse))
no_config = Storage(name="no-config", config=lambda at: Config(Local).create_storage())


def not_passed(results):
    return {key: result.message for key, result in results.items() if result.status != "pass"}


def refuses_unaligned_direct_writes(folder):
    try:
        descriptor = os.open(os.path.join(folder, "probe"), os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    except OSError:
        return False
    with open(descriptor, "wb", buffering=0) as file:
        try:
            file.write(b"x")
        except OSError:
            return True
    return False


def test_an_adapter_takes_functions():
    with pytest.raises(UsageError, match="config= must be a function"):
        Storage(name="acme", config=Config(Local))
    with pytest.raises(UsageError, match="variants= must map"):
        Storage(name="acme", config=Config, variants={"direct": Config(Local)})


def test_a_storage_in_place_of_its_config_is_a_usage_error(run_checks):
    with pytest.raises(UsageError, match=r"gave a LocalFileSystemStorage\. It must give"):
        run_checks(f"{__name__}:no_config", "storage.mkdir-creates")


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="this system has no direct I/O")
def test_direct_io_is_reported_just_where_the_file_system_refuses_it(run_checks, tmp_path):
    (result,) = run_checks("native-local", "storage.writes-any-size", profile="quick").values()
    if refuses_unaligned_direct_writes(tmp_path):
        assert (result.status, result.outcome) == ("fail", "refused")
        assert "use_direct_io=True" in result.message
        assert "Errno 22" in result.message
    else:
        assert result.status == "pass", result.message


def test_what_the_interface_leaves_open_raises_no_alarm(run_checks):
    only = ("storage.streams-*", "storage.rename-*", "storage.ls-*", "storage.any-*")
    assert not not_passed(run_checks(f"{__name__}:terse", *only, profile="quick"))


@pytest.mark.slow
def test_the_local_storage_passes_the_rest(run_checks):
    results = run_checks("native-local", "storage", profile="quick")
    assert not_passed(results).keys() <= {"storage.writes-any-size"}


@pytest.mark.slow
def test_the_reference_storage_passes_every_check(run_checks):
    assert not not_passed(run_checks("reference-native-s3", "storage", profile="quick"))
