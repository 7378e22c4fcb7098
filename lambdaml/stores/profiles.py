"""How to use each kind of store. They stand here so that ``plan`` can read them without the clients."""

from lambdaml.stores.base import KIB, MIB, Profile

DYNAMODB_ITEM_BYTES = 350_000  # an item may have 400 KB

FOLDER = Profile(shortest_poll=0.00005, longest_poll=0.01)
S3 = Profile(split_bytes=2 * MIB, segment_bytes=8 * MIB, shortest_poll=0.004, longest_poll=0.5)
# Redis is faster when it can reuse a few megabytes than when it holds a whole vector of each rank.
REDIS = Profile(lap_by_lap=True, wave_bytes=256 * MIB, volatile=True)
DYNAMODB = Profile(segment_bytes=DYNAMODB_ITEM_BYTES - KIB, shortest_poll=0.002, longest_poll=0.25)


def memcached(capacity: int) -> Profile:
    # Up to three rounds are alive at once, and each size of message keeps pages of its own long after it is gone.
    return Profile(segment_bytes=999_000, wave_bytes=capacity // 32, volatile=True)


def thrift(capacity: int) -> Profile:
    return Profile(wave_bytes=capacity // 4, volatile=True, sums=True)
