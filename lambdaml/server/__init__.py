"""The Thrift parameter server."""
