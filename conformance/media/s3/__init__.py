"""S3 servers, and a proxy in front of them that records requests and injects faults."""
