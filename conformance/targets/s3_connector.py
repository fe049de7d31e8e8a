"""Amazon's S3 Connector for PyTorch."""

from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

from conformance.adapter import Backend
from conformance.targets.importing import Factory

backend = Backend(
    name="s3torchconnector",
    medium="s3",
    writer=Factory(S3StorageWriter, {"region": "us-east-1"}),
    reader=Factory(S3StorageReader, {"region": "us-east-1"}),
)
