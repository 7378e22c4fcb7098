"""Looking into a channel from outside, with its own client."""

from pathlib import Path
from urllib.parse import urlsplit

import boto3
import pymemcache
import redis

from lambdaml.stores import open_store

CHANNELS = ["folder", "s3", "redis", "memcached", "dynamodb", "thrift"]


def keys_in(url):
    parts = urlsplit(url)
    if parts.scheme == "s3":
        pages = boto3.client("s3").get_paginator("list_objects_v2").paginate(Bucket=parts.netloc, Prefix=parts.path[1:])
        return [item["Key"] for page in pages for item in page.get("Contents", ())]
    if parts.scheme == "dynamodb":
        return [item["key"]["S"] for item in boto3.client("dynamodb").scan(TableName=parts.netloc)["Items"]]
    if parts.scheme == "redis":
        with redis.Redis(parts.hostname, parts.port) as client:
            return [key.decode() for key in client.scan_iter()]
    if parts.scheme == "thrift":
        with open_store(url) as store:
            return ["an item"] * store.ping()["keys"]
    if parts.scheme == "memcached":
        client = pymemcache.Client((parts.hostname, parts.port))
        count = client.stats()[b"curr_items"]
        client.close()
        return ["an item"] * count
    return [str(path.relative_to(url)) for path in Path(url).rglob("*") if path.is_file()]
