"""A user's package, with one line of it changed."""

SOURCE = """\
import os

from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter


class AcmeWriter(FileSystemWriter):
    def __init__(self, path):
        super().__init__(path)
        self.label = "acme"

    def write_data(self, plan, planner):
        self.label.upper()
        return super().write_data(plan, planner)


class AcmeReader(FileSystemReader):
    def read_metadata(self):
        return super().read_metadata()
"""
CLASSES = ("--writer", "acme:AcmeWriter", "--reader", "acme:AcmeReader")


def acme(folder, old="", new=""):
    """Returns the number of the changed line."""
    assert old in SOURCE
    (folder / "acme.py").write_text(SOURCE.replace(old, new) if old else SOURCE)
    return SOURCE.partition(old)[0].count("\n") + 1 if old else 0
