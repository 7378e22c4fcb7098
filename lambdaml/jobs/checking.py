"""From what a user gave to options that fit together."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from lambdaml.algorithms import ALGORITHMS, AUTO, SGD_OPTIONS
from lambdaml.algorithms.refusals import check_settings
from lambdaml.errors import InputError, suggest
from lambdaml.jobs.options import RULES, Options, flag
from lambdaml.jobs.rules import PLACE, convert
from lambdaml.models import family_of, user_code
from lambdaml.stores import Address, check_scheme
from lambdaml.sync.names import check_job_name

_PER_ALGORITHM = sorted({name for entry in ALGORITHMS.values() for name in entry.options})
_PLACES = [name for name, rule in RULES.items() if rule is PLACE]
_FAMILIES = {"clusters": "kmeans", "task": "network", "loss": "network"}
_FAMILY_NAMES = {"linear": "linear models", "network": "networks", "kmeans": "--model kmeans"}


def parse_options(given: Mapping[str, object], base: Options | None = None) -> tuple[Options, str | None]:
    """Checked options with absolute paths, and the channel's password, which they no longer hold."""
    options, password = parse_part(given, base)
    _check_model(options)
    _check_algorithm(options)
    _check_together(options)
    if options.workers:
        check_for_workers(options, options.workers)
    return options, password


def parse_part(given: Mapping[str, object], base: Options | None = None) -> tuple[Options, str | None]:
    """The same, for options that others will join. Each is checked only by itself."""
    for name in sorted(given.keys() - RULES.keys()):
        raise InputError(f"Unknown option {name!r}.{suggest(name, RULES)} `lambdaml train --help` lists them.")
    values = {
        name: convert(f"{name} ({flag(name)})" if name != "data" else name, value, RULES[name])
        for name, value in given.items()
        if value is not None
    }
    addresses = {name: Address.parse(values[name]) for name in _PLACES if name in values}
    values |= {name: str(address) for name, address in addresses.items()}
    options = replace(base or Options(), **values)
    options = replace(options, **{name: user_code.locate(given) for name, given in options.functions().items()})  # type: ignore[arg-type]
    if options.name is not None:
        check_job_name(options.name)
    if "channel" not in addresses:
        return options, None
    check_scheme(addresses["channel"])
    return options, addresses["channel"].password


def chosen(options: Options) -> str:
    """The algorithm, where ``auto`` can be settled without the data."""
    return AUTO.get(family_of(options.model), "auto") if options.algorithm == "auto" else options.algorithm


def check_for_workers(options: Options, workers: int) -> None:
    check_settings(options.algorithm, asdict(options), workers)


def _check_model(options: Options) -> None:
    family = family_of(options.model)
    for name, owner in _FAMILIES.items():
        if getattr(options, name) is not None and family != owner:
            hint = " A linear regression is --model linear." * (options.task == "regression" and family == "linear")
            raise InputError(
                f"{name} ({flag(name)}) belongs to {_FAMILY_NAMES[owner]}. Leave it out, or change --model.{hint}"
            )
    if (entry := ALGORITHMS.get(options.algorithm)) and family not in entry.families:
        fitted = " and ".join(_FAMILY_NAMES[each] for each in entry.families)
        raise InputError(f"{options.algorithm} fits {fitted}, not {options.model}. Use --algorithm auto.")
    if (options.l1 and family != "linear") or (options.l2 and family == "kmeans"):
        raise InputError(
            f"{_FAMILY_NAMES[family].capitalize()} cannot have {'--l1' if options.l1 else '--l2'}. Leave it out."
        )
    if "optimizer" in options.functions():
        if family != "network":
            raise InputError("An optimiser of your own needs a network. Use --optimizer sgd or adam.")
        if options.lr or options.momentum is not None:
            raise InputError(
                "Your optimiser has its own rate and momentum. Set them there, not with --lr or --momentum."
            )


def _check_algorithm(options: Options) -> None:
    # auto may be given SGD's options, so that one event suits every handler. ``unused`` warns of them.
    entry = ALGORITHMS.get(chosen(options))
    for name in _PER_ALGORITHM:
        if getattr(options, name) is not None and name not in (entry.options if entry else (*SGD_OPTIONS, "tol")):
            users = " or ".join([other for other, entry in ALGORITHMS.items() if name in entry.options][:3])
            raise InputError(
                f"{name} ({flag(name)}) does not apply to {chosen(options)}. Leave it out, or use --algorithm {users}."
            )
    if options.l1 and entry and not entry.takes_l1:
        raise InputError(f"{options.algorithm} has no proximal step for l1 (--l1). Use --algorithm auto or admm.")


def _check_together(options: Options) -> None:
    if options.patience and not options.validation:
        raise InputError("--patience watches the validation loss. Add --validation 0.1, say.")
    if options.lr_decay and options.lr_schedule == "constant":
        raise InputError("--lr-decay does not apply to a constant schedule. Use --lr-schedule exponential or step.")
    if options.lr_step and options.lr_schedule != "step":
        raise InputError("--lr-step belongs to the step schedule. Add --lr-schedule step.")
    if options.test_label_file and not options.test:
        raise InputError("--test-label-file holds the labels of the test features. Name those with --test.")
    if options.stack and options.on != "lambda":
        raise InputError("--stack names a deployment on AWS. Add --on lambda.")
    if options.detach and options.out:
        raise InputError("--out needs this command to wait for the model. Leave out --detach, or --out.")


def unused(options: Options) -> list[str]:
    """Warnings about options that were accepted and will have no effect."""
    places = (options.store or "", options.channel or "")
    if options.max_cost and options.on == "local" and not any(p.startswith(("s3://", "dynamodb://")) for p in places):
        return ["This job uses nothing that AWS bills, so --max-cost never stops it."]
    idle = [flag(name) for name in SGD_OPTIONS if getattr(options, name) is not None]
    if chosen(options) != "auto" or not idle:
        return []
    return [f"auto fits this model without SGD and ignores {', '.join(idle)}. For SGD, add --algorithm grad-avg."]
