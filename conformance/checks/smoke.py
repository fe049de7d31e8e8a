"""The plainest use of each kind of target. If it fails, no other check runs."""

from conformance.checks.registry import check
from conformance.drivers.backend import BackendDriver
from conformance.drivers.manager import ManagerDriver
from conformance.drivers.storage import StorageDriver, payload
from conformance.states.stamped import Stamp
from conformance.states.tensors import values

_LIKELY = "A mistake in the adapter, in an argument, or on the path that every save takes."


@check("roundtrip.smoke-test", likely=_LIKELY, reading=True)
def backend_works(backend: BackendDriver) -> None:
    """One small tensor is saved, and loads in the same process."""
    at = backend.saved(state := {"w": values((2, 3), 0)})
    backend.must_load(state, None, backend.reader(at))
    backend.trial("one tensor")


@check("manager.smoke-test", likely=_LIKELY)
def manager_works(manager: ManagerDriver) -> None:
    """One job saves step 1 and closes its manager, and the next resumes from it."""
    manager.run(at := manager.folder(), 1)
    manager.resume(at).must_be(Stamp(1))
    manager.trial("one step")


@check("storage.smoke-test", likely=_LIKELY)
def storage_works(storage: StorageDriver) -> None:
    """One file of 4 KiB is written, and read back."""
    storage.shelf({"file": payload(4096)}).must_read("file", payload(4096))
    storage.trial("one file")
