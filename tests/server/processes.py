"""A server in a process of its own, on a free port of the loopback address."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

MODEL = "model"
JSON = {"Content-Type": "application/json"}


def saying(script, text=""):
    """The messages to which the scripted server answers with `script`."""
    return [{"role": "user", "content": f"{text}«{script.encode().hex()}»"}]


class Server:
    def __init__(self, process, key):
        self.process, self.log = process, []
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        for line in process.stderr:
            self.log.append(line)
            if found := re.match(r"Serving .* at (http://127\.0\.0\.1:(\d+)/v1)", line):
                break
        assert found, "".join(self.log)
        threading.Thread(target=lambda: self.log.extend(process.stderr), daemon=True).start()
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(base_url=self.url, api_key=key or "none", max_retries=0)

    def chat(self, messages, **options):
        return self.client.chat.completions.create(model=MODEL, messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=MODEL, prompt=prompt, **options)

    def call(self, path, body=None, headers=JSON):
        """The status and the text. A body that is a dict is sent as JSON, and none is a GET."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as link:
            content = json.dumps(body) if isinstance(body, dict) else body
            link.request("GET" if body is None else "POST", path, content, self._headers | headers)
            response = link.getresponse()
            return response.status, response.read().decode()

    def send(self, path, body, *, cut=0):
        """A socket with little room, on which a request has been sent, less its last `cut` bytes."""
        content, link = json.dumps(body).encode(), socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        link.connect(("127.0.0.1", self.port))
        headers = self._headers | JSON | {"Host": "localhost", "Content-Length": len(content)}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        link.sendall("\r\n".join(lines).encode() + content[: len(content) - cut])
        return link

    def metrics(self):
        """By name, with any label's value after it."""
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return {
            " ".join([each.name.removeprefix("specialized_decode_"), *each.labels.values()]): each.value
            for family in families
            for each in family.samples
        }

    def wait_for(self, **values):
        deadline = time.monotonic() + 120
        while not (found := self.metrics()).items() >= values.items():
            assert time.monotonic() < deadline, {name: found.get(name) for name in values}
            time.sleep(0.02)
        return found


@contextlib.contextmanager
def serving(model, *options, module="specialized_decode", key=None, on_gpu=False):
    line = [sys.executable, "-m", module, "serve", model, "--port", 0, "--served-model-name", MODEL, *options]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    environment |= {"SPECIALIZED_DECODE_API_KEY": key} if key else {}
    with subprocess.Popen(
        [*map(str, line)], cwd=Path(__file__).parents[2], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Server(process, key)
        finally:
            process.kill()
