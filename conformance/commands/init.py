"""`init`: write what a project needs for a badge, and replace nothing."""

import argparse
import json
import os
import re
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2

from conformance.errors import UsageError
from conformance.report.text import inert
from conformance.targets.discovery import Found, discover, reader_for

ADAPTER, WORKFLOW = "conformance_adapter.py", ".github/workflows/conformance.yml"
_S3_CLIENTS = {"boto3", "botocore", "s3fs", "minio", "s3torchconnector", "aioboto3"}
_SERVICE_CLIENTS = {"redis", "gcsfs", "adlfs", "azure", "psycopg", "psycopg2", "pymongo", "grpc"}
_VALUES = {  # of a parameter, by its name
    r"^bucket": "at.bucket",
    r"endpoint": "at.endpoint_url",
    r"^region": "at.region",
    r"^host": "at.host",
    r"^port": "at.port",
}
_MANAGER_VALUES = {r"^states?$|stateful|objects": "states", r"keep|retain|limit": "keep"}


def init(_: argparse.Namespace) -> int:
    project = Path.cwd()
    found = discover(project)
    if not (targets := _targets(found)):
        raise UsageError(
            "No StorageWriter, StorageReader or checkpoint manager is defined in this folder."
            " Run `init` at the top of your project, or write an adapter by hand."
        )
    installable = any((project / name).exists() for name in ("pyproject.toml", "setup.py"))
    repository = _on_github(_origin()) or "ORG/REPO"
    badges = [f"https://github.com/{repository}/raw/badges/{t['job']}/badge.svg" for t in targets]
    folders = {os.path.relpath(each.folder, project) for each in found} - {"."}
    values = {
        "targets": targets,
        "imports": sorted({line for target in targets for line in target["imports"]}),
        "folders": sorted(folders),
        "installable": installable,
        "requirements": not installable and (project / "requirements.txt").exists(),
        "suite": (suite := _suite()),
        "action": _on_github(suite) or "OWNER/dcp-conformance",
        "badges": [f"![DCP conformance]({url})" for url in badges],
        "adapter": ADAPTER,
        "blanks": "..." in repr(targets),
    }
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    templates = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    has_tox = any((project / name).exists() for name in ("tox.ini", "tox.toml"))
    with suppress(OSError):
        has_tox |= b"[tool.tox" in (project / "pyproject.toml").read_bytes()
    ours = Path("tox.ini").is_file() and b"[testenv:conformance]" in Path("tox.ini").read_bytes()
    tox = "tox-conformance.ini" if has_tox and not ours else "tox.ini"
    for name, template in {ADAPTER: "adapter", tox: "tox", WORKFLOW: "workflow"}.items():
        print(_create(name, templates.get_template(f"{template}.jinja").render(values)))
    told = templates.get_template("next_steps.jinja").render(values, tox=tox, workflow=WORKFLOW)
    print(inert(told), end="")
    return 0


def _create(name: str, text: str) -> str:
    try:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with open(name, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return f"Kept   {name}, which exists"
    except OSError as error:
        raise UsageError(f"Cannot write {name}: {error.strerror}.") from None
    return f"Wrote  {name}"


def _targets(found: list[Found]) -> list[dict[str, Any]]:
    pairs = [(each, reader_for(each, found)) for each in found if each.role == "writer"]
    paired = [reader for _, reader in pairs]
    lone = [(None, each) for each in found if each.role == "reader" and each not in paired]
    targets = [_backend(*pair) for pair in (*pairs, *lone)]
    targets += [_manager(each) for each in found if each.role == "manager"]
    for number, target in enumerate(targets):
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", target["name"]).lower()
        clashes = any(other["name"] == target["name"] for other in targets[:number])
        target["variable"] = f"{words}_{target['kind']}" + f"_{number}" * clashes
        target["job"] = target["variable"].replace("_", "-")
        if len(targets) == 1:
            target["variable"], target["job"] = target["kind"], "conformance"
    return targets


def _backend(writer: Found | None, reader: Found | None) -> dict[str, Any]:
    """Where the project has only one half, torch's own class is the other."""
    ours = [each for each in (writer, reader) if each]
    medium, imports, calls = _medium(ours), [], {}
    for role, each in {"Writer": writer, "Reader": reader}.items():
        module = each.module if each else "torch.distributed.checkpoint"
        imports.append(f"import {module}")
        call = f"{each.name}({_arguments(each, medium)})" if each else f"FileSystem{role}(at.uri)"
        calls[role.lower()] = f"{module}.{call}"
    name = re.sub("(Storage)?(Writer|Reader)$", "", ours[0].name) or ours[0].name
    more = {"medium": medium, "imports": imports, "reader_only": writer is None}
    return {"kind": "backend", "name": name, **calls, **more}


def _manager(found: Found) -> dict[str, Any]:
    medium = _medium([found])
    return {
        "kind": "manager",
        "name": found.name,
        "medium": medium,
        "imports": [f"import {found.module}"],
        "open": f"{found.module}.{found.name}({_arguments(found, medium)})",
        "load": next(each for each in ("load", "resume", "restore") if each in found.methods),
        "lacks": [each for each in ("wait", "close") if each not in found.methods],
    }


def _medium(classes: list[Found]) -> str:
    imports = {name for each in classes for name in each.imports}
    has_address = any({"host", "port"} <= each.parameters.keys() for each in classes)
    if imports & _S3_CLIENTS:
        return "s3"
    return "service" if imports & _SERVICE_CLIENTS or has_address else "local"


def _arguments(found: Found, medium: str) -> str:
    """A required one that cannot be guessed is `...`, which the user is told to replace."""
    rules = dict(_VALUES) if medium != "local" else {}
    rules |= _MANAGER_VALUES if found.role == "manager" else {}
    in_bucket = medium == "s3" and any(name.startswith("bucket") for name in found.parameters)
    words = []
    for number, (name, required) in enumerate(found.parameters.items()):
        value = next((value for rule, value in rules.items() if re.search(rule, name)), "")
        if name == found.location and not value:
            value = "at.prefix" if in_bucket else "at.uri"
        if value or required:
            words.append(f"{name}=" * bool(number) + (value or "..."))
    return ", ".join(words)


def _suite() -> str:
    """What pip would install this suite from."""
    source = Path(__file__).parents[2].as_uri()
    with suppress(metadata.PackageNotFoundError):
        direct = metadata.distribution("dcp-conformance").read_text("direct_url.json")
        if origin := json.loads(direct or "{}"):
            source = "git+" * ("vcs_info" in origin) + origin["url"]
    return os.environ.get("DCP_CONFORMANCE") or re.sub(r"//[^/@]*:[^/@]*@", "//", source)


def _origin() -> str:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "config", "remote.origin.url"]
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    return ""


def _on_github(url: str) -> str:
    found = re.search(r"github\.com[:/]([\w.-]+/[\w.-]+?)(\.git)?/?(@.*)?$", url.strip())
    return found[1] if found else ""
