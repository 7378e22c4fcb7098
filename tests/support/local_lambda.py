"""Lambda on loopback: the Invoke API in front of AWS's own runtime client, which runs the built zips.

It has deadlines, warm reuse, asynchronous queueing with retries, a concurrency cap, payload limits
and the stop after 16 hops. The functions are those of the template. For `doctor`, it also describes their stack.
"""

import json
import os
import platform
import queue
import re
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qs, unquote

from lambdaml.aws.runtime import Runtime
from tests.support.proxy import Loopback
from tests.support.servers import ROOT, wait_until

THIS_ARCHITECTURE = ("--arch", "arm64" if platform.machine() == "aarch64" else "x86_64")
THIS_RUNTIME = ("--python", f"{sys.version_info.major}.{sys.version_info.minor}", *THIS_ARCHITECTURE)
DEFAULT_PYTHON = ROOT / f".tools/python{Runtime().python}"
MOST_HOPS = 16
PAYLOAD_LIMITS = {"Event": 1 << 20, "RequestResponse": 6 << 20}


def lambda_error(status, code, message="injected"):
    return status, {"x-amzn-ErrorType": code}, json.dumps({"message": message}).encode()


@dataclass
class Call:
    function: str
    payload: bytes
    hops: int
    request_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    retries: int = 0
    due: float = 0.0


class Sandbox(Loopback):
    """One runtime client, and the Runtime API that it polls."""

    def __init__(self, function, environment, code, python, runtime, folder):
        super().__init__()
        self.function = function
        self.temporary = Path(tempfile.mkdtemp(dir=folder, prefix="sandbox-"))
        self.log = self.temporary.with_suffix(".log")
        self._calls, self._answers = queue.Queue(), queue.Queue()
        self._deadline = None
        environment = environment | {
            "AWS_LAMBDA_RUNTIME_API": self.endpoint.removeprefix("http://"),
            "AWS_LAMBDA_FUNCTION_NAME": function["FunctionName"],
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": str(function["MemorySize"]),
            # An image has its packages installed, beside the code.
            "PYTHONPATH": f"{code}:{runtime}" + f":{sysconfig.get_path('purelib')}" * ("ImageConfig" in function),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(self.temporary),
        }
        with self.log.open("wb") as log:
            command = [
                python,
                "-S",
                "-m",
                "awslambdaric",
                function.get("Handler") or function["ImageConfig"]["Command"][0],
            ]
            self.process = subprocess.Popen(command, env=environment, cwd=code, stdout=log, stderr=log)

    def answer(self, request):
        if not request.path.endswith("/next"):
            self._answers.put((request.path.endswith("/error"), request.body))
            return 202, {}, b""
        if (call := self._calls.get()) is None:
            return None
        self._deadline = time.time() + self.function["Timeout"]
        headers = {
            "Content-Type": "application/json",
            "Lambda-Runtime-Aws-Request-Id": call.request_id,
            "Lambda-Runtime-Deadline-Ms": int(self._deadline * 1000),
            "Lambda-Runtime-Invoked-Function-Arn": f"arn:aws:lambda:us-east-1:000000000000:function:{call.function}",
            "Lambda-Runtime-Trace-Id": f"Root=1-0-0;Lineage=0:{call.hops}",
        }
        return 200, headers, call.payload

    def run(self, call):
        """Whether it failed, and its payload."""
        self._deadline = None
        self._calls.put(call)
        while self.process.poll() is None and time.time() < (self._deadline or float("inf")):
            try:
                return self._answers.get(timeout=0.02)
            except queue.Empty:
                continue
        kind = "Sandbox.Timedout" if self.process.poll() is None else "Runtime.ExitError"
        self.end()
        return True, json.dumps({"errorType": kind}).encode()

    def end(self):
        self.process.kill()
        self.process.wait()
        self._calls.put(None)


class LocalLambda(Loopback):
    def __init__(self, template, code, folder, concurrency=100, retry_seconds=1.0, python=None):
        """``code`` maps each zip's key, or the image's URI, to the folder where it is unpacked.

        ``python`` is the folder of another Python than this one, with the runtime client in ``runtime``.
        """
        self.template = template
        self.store = f"s3://{template.bucket}"
        self.functions = {
            function["FunctionName"]: function for function in template.resources("AWS::Lambda::Function")
        }
        self.concurrency = self.free = concurrency  # the quota, and the part of it that others leave us
        self.retry_seconds = retry_seconds
        self.copies = 1  # how often each asynchronous event is delivered
        self.environment = {}
        self.intercept = lambda request: None
        self.calls, self.outcomes, self.sandboxes = [], [], []
        self.most_running = self.loops_stopped = 0
        self._code, self._folder = code, folder
        self._runtime = Path(tempfile.mkdtemp(dir=folder, prefix="runtime-"))
        for module in filter(
            None, map(find_spec, ("awslambdaric", "runtime_client", "simplejson", "snapshot_restore_py"))
        ):
            origin = Path(module.origin).parent if module.submodule_search_locations else Path(module.origin)
            (self._runtime / origin.name).symlink_to(origin)
        self._python = (python / "bin/python", python / "runtime") if python else (sys.executable, self._runtime)
        self._lock = threading.Lock()
        self._queued, self._idle, self._running, self._closed = [], [], 0, False
        super().__init__()
        threading.Thread(target=self._dispatch, daemon=True).start()

    def answer(self, request):
        if own := self.intercept(request):
            return own
        if request.path == "/":
            return self._answer_query(parse_qs(request.body.decode())["Action"][0])
        if "account-settings" in request.path:
            limits = {"ConcurrentExecutions": self.concurrency, "UnreservedConcurrentExecutions": self.concurrency}
            return 200, {}, json.dumps({"AccountLimit": limits}).encode()
        name = unquote(request.path.split("/")[3]).rpartition(":")[2]
        if name not in self.functions:
            return lambda_error(404, "ResourceNotFoundException")
        if request.path.endswith("/recursion-config"):
            setting = {"RecursiveLoop": self.functions[name].get("RecursiveLoop", "Terminate")}
            return 200, {}, json.dumps(setting).encode()
        if request.method == "GET":
            keys = (
                "FunctionName",
                "MemorySize",
                "EphemeralStorage",
                "Timeout",
                "Environment",
                "PackageType",
                "Runtime",
            )
            configuration = {key: self.functions[name].get(key) for key in (*keys, "Handler", "Runtime")}
            return 200, {}, json.dumps({"Configuration": configuration}).encode()
        return self._invoke(name, request)

    def _answer_query(self, action):
        """STS's GetCallerIdentity, or CloudFormation's DescribeStacks."""
        names = ("CodeVersion", "CustomHandler", "ChannelBucketArns", "SelfInvoke")
        parameters = "".join(f"<member><ParameterKey>{name}</ParameterKey></member>" for name in names)
        outputs = "<member><OutputKey>WorkerFunction</OutputKey><OutputValue>lambdaml-worker</OutputValue></member>"
        stack = f"<StackStatus>CREATE_COMPLETE</StackStatus><Parameters>{parameters}</Parameters>"
        result = {
            "GetCallerIdentity": "<Arn>arn:aws:iam::000000000000:user/tester</Arn>",
            "DescribeStacks": f"<Stacks><member>{stack}<Outputs>{outputs}</Outputs></member></Stacks>",
        }[action]
        return 200, {}, f"<{action}Response><{action}Result>{result}</{action}Result></{action}Response>".encode()

    def _invoke(self, name, request):
        kind = request.headers.get("X-Amz-Invocation-Type", "RequestResponse")
        if len(request.body) > PAYLOAD_LIMITS[kind]:
            return lambda_error(413, "RequestEntityTooLargeException")
        lineage = re.search(r"Lineage=0:(\d+)", request.headers.get("X-Amzn-Trace-Id", ""))
        call = Call(name, request.body, int(lineage[1]) + 1 if lineage else 1)
        if call.hops > MOST_HOPS and self.functions[name].get("RecursiveLoop") != "Allow":
            self.loops_stopped += 1
            return lambda_error(400, "RecursiveInvocationException")
        with self._lock:
            self.calls.append(call)
            if kind == "Event":
                self._queued += [Call(name, call.payload, call.hops, call.request_id) for _ in range(self.copies)]
                return 202, {}, b""
            if not self._admit():
                return lambda_error(429, "TooManyRequestsException")
        failed, payload = self._run(call)
        return 200, {"X-Amz-Function-Error": "Unhandled"} if failed else {}, payload

    def _admit(self):
        if self._running >= self.free:
            return False
        self._running += 1
        self.most_running = max(self.most_running, self._running)
        return True

    def _dispatch(self):
        while not self._closed:
            with self._lock:
                for call in [call for call in self._queued if call.due <= time.monotonic()]:
                    if self._admit():
                        self._queued.remove(call)
                        threading.Thread(target=self._run, args=(call, True), daemon=True).start()
            time.sleep(0.01)

    def _run(self, call, is_event=False):
        function = self.functions[call.function]
        with self._lock:
            if self._closed:
                return True, b"{}"
            warm = [box for box in self._idle if box.function is function and box.process.poll() is None]
            if warm:
                self._idle.remove(sandbox := warm[-1])
            else:
                environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
                environment |= {"AWS_ENDPOINT_URL_LAMBDA": self.endpoint}
                environment |= function["Environment"]["Variables"] | self.environment
                code = self._code[function["Code"].get("ImageUri") or function["Code"]["S3Key"]]
                self.sandboxes.append(sandbox := Sandbox(function, environment, code, *self._python, self._folder))
        failed, payload = sandbox.run(call)
        if len(payload) > PAYLOAD_LIMITS["RequestResponse"]:
            failed, payload = True, b'{"errorType": "Function.ResponseSizeTooLarge"}'
        with self._lock:
            self.outcomes.append((failed, payload))
            self._idle.append(sandbox)
            self._running -= 1
            if failed and is_event and call.retries < 2:
                call.retries += 1
                call.due = time.monotonic() + call.retries * self.retry_seconds
                self._queued.append(call)
        return failed, payload

    def kill_running(self):
        with self._lock:
            busy = [box for box in self.sandboxes if box not in self._idle]
            for sandbox in busy:
                sandbox.process.kill()
        return len(busy)

    def drain(self):
        wait_until(lambda: not self._running and not self._queued, 60, "an idle Lambda")

    def logs(self):
        return "".join(sandbox.log.read_text() for sandbox in self.sandboxes)

    def __exit__(self, *_):
        with self._lock:
            self._closed = True
        for sandbox in self.sandboxes:
            sandbox.end()
            sandbox.__exit__()
        super().__exit__()
