"""Checks the manager's arguments against each other, and builds its engine and storage."""

from collections.abc import Mapping
from typing import Any

from reference_impl.manager.config import MODEL, Config, expanded
from reference_impl.manager.dcp_engine import ReaderSource, WriterSource, dcp_engine
from reference_impl.manager.engine import Engine
from reference_impl.manager.manifest import RESERVED
from reference_impl.stores import Storage, storage_for


def check_states(config: Config, states: Mapping[str, Any]) -> None:
    if not isinstance(states, Mapping) or not states or not all(type(k) is str for k in states):
        raise ValueError("states must be a dict with at least one entry, and string keys")
    if taken := [key for key in RESERVED if key in states]:
        raise ValueError(f"states may not have the key {taken[0]!r}, which the manager uses")
    if unknown := [key for key in config.exclude_from_loading if key not in states]:
        raise ValueError(f"exclude_from_loading names {unknown}; the states are {list(states)}")
    initial = config.initial_load_path is not None and config.initial_load_model_only
    needs = {
        "last_save_model_only": config.last_save_model_only,
        "initial_load_model_only": initial,
    }
    for name, is_set in needs.items():
        if is_set and MODEL not in states:
            raise ValueError(f"{name}=True needs a state named {MODEL!r}")


def assemble(
    config: Config,
    states: Mapping[str, Any],
    writer: WriterSource | None,
    reader: ReaderSource | None,
    storage: Any,
) -> tuple[Engine, Storage]:
    folder = expanded(config.folder)
    if storage is None:
        try:
            storage = storage_for(folder)
        except (ValueError, ImportError) as error:
            raise ValueError(f"folder={folder!r} has no default storage: {error}") from error
    if config.engine == "dcp":
        if not isinstance(storage, Storage) or isinstance(storage, type):
            raise ValueError(f"storage={storage!r} must be a reference_impl.Storage")
        return dcp_engine(folder, storage, writer, reader), storage
    if writer is not None or reader is not None:
        raise ValueError("storage_writer and storage_reader need engine='dcp'; pass storage")
    try:
        from reference_impl.manager.native_engine import native_engine
    except ImportError as error:
        raise ImportError(
            f"engine='native' needs torch_checkpointing, from the extra 'native': {error}"
        ) from error
    return native_engine(folder, [*states, *RESERVED], storage)
