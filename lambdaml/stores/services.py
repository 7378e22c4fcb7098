"""The kinds of store, and what can be known of each without its client. A new kind needs a line in ``SERVICES``."""

from dataclasses import dataclass, replace

from lambdaml.errors import InputError
from lambdaml.stores.address import Address
from lambdaml.stores.base import KIB, MIB, Profile

DYNAMODB_ITEM_BYTES = 350_000  # an item may have 400 KB

FOLDER = Profile(shortest_poll=0.00005, longest_poll=0.01)
S3 = Profile(
    split_bytes=2 * MIB, segment_bytes=8 * MIB, overlap_bytes=MIB, shortest_poll=0.004, longest_poll=0.5, is_slow=True
)
# Redis is faster when it can reuse a few megabytes than when it holds a whole vector of each rank.
REDIS = Profile(lap_by_lap=True, wave_bytes=256 * MIB, volatile=True)
DYNAMODB = Profile(segment_bytes=DYNAMODB_ITEM_BYTES - KIB, shortest_poll=0.002, longest_poll=0.25, is_slow=True)


def memcached(capacity: int) -> Profile:
    # Up to three rounds are alive at once, and each size of message keeps pages of its own long after it is gone.
    return Profile(segment_bytes=999_000, wave_bytes=capacity // 32, volatile=True)


def thrift(capacity: int) -> Profile:
    return Profile(wave_bytes=capacity // 4, volatile=True, can_sum=True)


@dataclass(frozen=True)
class Service:
    name: str  # the prefix of its counters and prices, as in s3.put
    module: str  # in this package. Its ``open_at`` opens a store
    profile: Profile  # for the planner. An open store has its own
    is_local: bool = False
    is_durable: bool = False  # whether it can list, and keep files
    is_billed: bool = False  # whether it is an AWS service that bills requests, and can be reached from anywhere
    bills_by_size: bool = False  # whether it bills units of data written and read, and not requests
    suggested_url: str | None = None  # what ``plan`` suggests as a --channel; "" for none, and None not to try it


_CACHE_BYTES = 1024 * MIB  # that the planner assumes
_REDIS = Service("redis", "redis", REDIS, suggested_url="redis://HOST")

SERVICES = {  # by the URL's scheme
    "file": Service("folder", "folder", FOLDER, is_local=True, is_durable=True),
    "s3": Service("s3", "s3", S3, is_durable=True, is_billed=True, suggested_url=""),
    "dynamodb": Service(
        "dynamodb",
        "dynamodb",
        DYNAMODB,
        is_billed=True,
        bills_by_size=True,
        suggested_url="dynamodb://{stack}-messages",
    ),
    "redis": _REDIS,
    "rediss": _REDIS,
    "memcached": Service("memcached", "memcached", memcached(_CACHE_BYTES)),
    "thrift": Service("thrift", "thrift", thrift(_CACHE_BYTES), suggested_url="thrift://HOST"),
}
_S3_EXPRESS = replace(SERVICES["s3"], name="s3express", suggested_url=None)

# What ``--channel KIND`` means in a rehearsal, where a folder stands in for any server.
REHEARSAL_URLS = {each.name: f"{scheme}://rehearsal" for scheme, each in SERVICES.items() if scheme == each.name}
REHEARSAL_URLS[_S3_EXPRESS.name] = "s3://rehearsal--x-s3"


def is_express_bucket(name: str) -> bool:
    return name.endswith("--x-s3")


def service_of(url: str) -> Service:
    address = Address.parse(url)
    if address.scheme not in SERVICES:
        known = ", ".join(f"{scheme}://" for scheme, service in SERVICES.items() if not service.is_local)
        raise InputError(f"{address} is no kind of store that LambdaML knows. Use a folder or {known}.")
    return _S3_EXPRESS if address.scheme == "s3" and is_express_bucket(address.host) else SERVICES[address.scheme]


def service_named(name: str) -> Service:
    return next(service for service in (*SERVICES.values(), _S3_EXPRESS) if service.name == name)
