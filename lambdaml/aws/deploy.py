"""Bringing the stack to the state that the options describe."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lambdaml.aws.notifications import set_notification
from lambdaml.aws.package import Additions, Package, build
from lambdaml.aws.runtime import Runtime
from lambdaml.aws.settings import Settings, to_parameters
from lambdaml.aws.sources import code_version
from lambdaml.aws.stack import Change, Stack
from lambdaml.errors import InputError
from lambdaml.stores import Address, Meter, aws
from lambdaml.stores.s3 import S3Store

CODE_FOLDER = "code/"
_NO_CODE = "none"


class Deployment:
    def __init__(self, name: str, say: Callable[[str], None], *, dry_run: bool) -> None:
        self._name, self._say, self._dry_run = name, say, dry_run
        self._changes: list[Change] = []

    def run(self, settings: Settings, additions: Additions) -> dict[str, Any]:
        with aws.explained(f"the stack {self._name}"), tempfile.TemporaryDirectory() as folder:
            stack = self._open_stack()
            old = stack.parameters if stack.exists else {}
            identity = aws.client("sts", attempts=3).get_caller_identity()["Arn"]
            parameters = to_parameters(settings, old, identity, stack.region)
            if parameters.get("WatchBucket") and parameters["WatchBucket"] == stack.outputs.get("Bucket"):
                raise InputError("--watch cannot name the stack's own bucket: every message would start a function.")
            package = self._package(parameters, additions, Path(folder, "lambdaml.zip"))
            self._update(stack, old, parameters, package)
        if not self._changes:
            self._say(f"The stack {stack.name} is up to date.")
        changes = [change._asdict() for change in self._changes]
        about = {"stack": stack.name, "region": stack.region, "changes": changes, "applied": not self._dry_run}
        return about | {"outputs": stack.outputs}

    def _open_stack(self) -> Stack:
        stack = Stack(self._name)
        stack.settle()
        if stack.status == "ROLLBACK_COMPLETE" and not self._dry_run:
            self._say("Removing what is left of a first deployment that failed.")
            stack.delete()
        return stack

    def _package(self, parameters: dict[str, str], additions: Additions, path: Path) -> Package | None:
        """Build the zip, unless there is an image, and name it in the parameters."""
        if parameters.get("ImageUri"):
            if any(additions.include) or additions.requirements:
                raise InputError("--include and --requirements build a zip. With --image-uri, put them in the image.")
            parameters |= {"CodeKey": _NO_CODE, "CodeVersion": ""}
            return None
        given = {"--include": additions.include, "--requirements": additions.requirements}
        if forgotten := [flag for flag in parameters.get("CodeAdditions", "").split() if given[flag] in (None, [])]:
            raise InputError(
                f"The deployed zip was built with {' and '.join(forgotten)}. Give that again, or drop it with "
                f"{forgotten[0]} ''."
            )
        additions = replace(additions, include=[path for path in additions.include if path])
        given["--include"] = additions.include
        parameters["CodeAdditions"] = " ".join(flag for flag, value in given.items() if value)
        default = Runtime()
        runtime = Runtime(
            parameters.get("Python", default.python), parameters.get("Architecture", default.architecture)
        )
        package = build(runtime, replace(additions, handler=parameters.get("CustomHandler")), path, self._say)
        parameters |= {"Python": runtime.python, "Architecture": runtime.architecture, "CodeBucket": ""}
        parameters |= {"CodeKey": f"{CODE_FOLDER}{package.sha256[:32]}.zip", "CodeVersion": code_version()}
        return package

    def _update(self, stack: Stack, old: dict[str, str], parameters: dict[str, str], package: Package | None) -> None:
        was_image, is_image = bool(old.get("ImageUri")), package is None
        switches_kind = (was_image or old.get("CodeKey", _NO_CODE) != _NO_CODE) and was_image != is_image
        if not self._dry_run and (switches_kind or (package and not stack.exists)):
            # The zip needs the bucket first. And a function with a fixed name cannot change its kind in place.
            self._change(stack, parameters | {"CodeKey": _NO_CODE, "ImageUri": ""})
        if package and not self._dry_run:
            self._upload(stack, package, parameters["CodeKey"])
        if (before := old.get("WatchBucket")) and before != parameters["WatchBucket"]:
            self._watch(before, stack, None, "")
        self._change(stack, parameters)
        if bucket := parameters.get("WatchBucket"):
            self._watch(bucket, stack, stack.outputs.get("WatchFunction", "new"), parameters.get("WatchPrefix", ""))
        replaced = old.get("CodeKey") if not old.get("CodeBucket") else None
        if replaced and replaced.startswith(CODE_FOLDER) and replaced != parameters["CodeKey"] and not self._dry_run:
            with self._bucket(stack) as store:
                store.delete([replaced])

    def _change(self, stack: Stack, parameters: dict[str, str]) -> None:
        if (plan := stack.plan(parameters)) is None:
            return
        self._announce(plan.changes or [Change("modify", "Parameters", "AWS::CloudFormation::Stack")])
        if self._dry_run:
            stack.discard(plan)
            return
        stack.apply(plan)
        if worker := stack.outputs.get("WorkerFunction"):
            for waiter in ("function_active_v2", "function_updated_v2"):
                aws.client("lambda", attempts=5).get_waiter(waiter).wait(FunctionName=worker)

    def _upload(self, stack: Stack, package: Package, key: str) -> None:
        with self._bucket(stack) as store:
            if store.stat(key) is None:
                self._say(f"Uploading the code, {package.bytes / 1e6:.0f} MB.")
                store.copy_in(Address.parse(package.path), key, lambda amount: None)

    def _watch(self, bucket: str, stack: Stack, function: str | None, prefix: str) -> None:
        if set_notification(bucket, stack.name, function, prefix, apply=False):
            self._announce([Change("add" if function else "remove", f"s3://{bucket}/{prefix}", "notification")])
            set_notification(bucket, stack.name, function, prefix, apply=not self._dry_run)

    def _announce(self, changes: list[Change]) -> None:
        self._changes += changes
        for change in changes:
            self._say(f"  {change.action:<7} {change.resource} ({change.type})")

    @staticmethod
    def _bucket(stack: Stack) -> S3Store:
        return S3Store(Address("s3", stack.outputs["Bucket"]), Meter())
