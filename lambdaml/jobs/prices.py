"""What AWS charges for each thing that we count."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from lambdaml.errors import InputError, suggest

PRICES_VARIABLE = "LAMBDAML_PRICES"

# US dollars for one unit, in us-east-1. Caches are paid by the hour, not by use, so they are not here.
PRICES = {
    "lambda.invocations": 0.20 / 1e6,
    "lambda.gb_seconds_x86_64": 0.0000166667,
    "lambda.gb_seconds_arm64": 0.0000133334,
    "s3.put": 0.005 / 1000,
    "s3.list": 0.005 / 1000,
    "s3.get": 0.0004 / 1000,
    "s3express.put": 0.00113 / 1000,
    "s3express.list": 0.00113 / 1000,
    "s3express.get": 0.00003 / 1000,
    "s3express.bytes_written": 0.0032 / 2**30,
    "s3express.bytes_read": 0.0006 / 2**30,
    "dynamodb.write_units": 0.625 / 1e6,
    "dynamodb.read_units": 0.125 / 1e6,
}


def load_prices() -> dict[str, float]:
    """The table, with what the JSON file named by LAMBDAML_PRICES overrides."""
    if not (path := os.environ.get(PRICES_VARIABLE)):
        return PRICES
    try:
        overrides = msgspec.json.decode(Path(path).read_bytes(), type=dict[str, float])
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{PRICES_VARIABLE} must name a JSON file of prices by name: {error}") from None
    for name in overrides.keys() - PRICES.keys():
        raise InputError(f"{path} prices {name!r}, which is not counted.{suggest(name, PRICES)}")
    return PRICES | overrides


def cost(counts: Mapping[str, float]) -> float:
    return sum(price * counts.get(name, 0) for name, price in load_prices().items())
