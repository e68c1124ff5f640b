"""A server on loopback whose model a test can script, hold still or break, and plain HTTP to it."""

import http.client
import json
import os
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

import edgespec
from edgespec.chat.prompt_requests import item_request
from edgespec.models.loading.progress import ignore
from edgespec.models.model import load_model
from tests.doubles import Script
from tests.tiny import END, SPECIAL, make_model, write_tokenizer

KEY = "made-up"
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
ENDLESS = {"logit_bias": {str(END): -100}}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def make_agent_model(folder, kind="llama"):
    """A tiny model whose template thinks and calls tools."""
    make_model(folder, kind, max_position_embeddings=8192)
    write_tokenizer(
        folder, TEMPLATE, [*SPECIAL, "<think>", "</think>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    )
    return folder


def called(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def asking(route, text="Hello", **fields):
    """The least body of a route."""
    own = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}
    return own.get(route, {"messages": [{"role": "user", "content": text}]}) | {"max_tokens": 6} | fields


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def events(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


class Puppet:
    """A real runner. `going` lets its passes run, `script` replaces its logits, and `fault` fails them."""

    def __init__(self, runner):
        self.runner, self.script, self.fault = runner, None, None
        self.going = threading.Event()
        self.going.set()
        self.before_pass = lambda: None

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def run(self, batch, taps=()):
        self.before_pass()
        assert self.going.wait(30)
        if self.fault:
            raise self.fault
        return (self.script or self.runner).run(batch, taps)


class Rig:
    def __init__(self, folder, **options):
        self.lines, self.submitted, self._next = [], [], None
        self.worker = edgespec.Worker()
        self.session = self.worker.call(self._load, folder).result()
        self.server = edgespec.Server(self.session, port=0, log=self.lines.append, **{"api_key": KEY} | options)
        self.server.start(self.worker)
        self.port = int(self.server.url.rpartition(":")[2])
        self._held = ExitStack()

    def _load(self, folder):
        self._model = model = load_model(str(folder), progress=ignore)
        self.puppet = Puppet(model.runner)
        session = edgespec.Session(replace(model, runner=self.puppet))
        session.set_draft("ngram")
        self.submit = session.submit
        session.submit = self._submit
        return session

    def _submit(self, request, scope="", **options):
        self.submitted.append(request)
        if self._next is not None:
            script = Script(self.puppet.runner)
            script.tokens, script.start = self._next, self.session.count_tokens(request, **options)
            self.puppet.script = script
        return self.submit(request, scope=scope, **options)

    def say(self, text):
        """Make the model give this reply from now on; with None, its own."""
        self._next = None if text is None else self.session.encode(text)
        self.puppet.script = None

    def prompt(self):
        """The text that the model was given for the last request."""
        request = item_request(self._model, self.submitted[-1], edgespec.Settings(), raw=False, system=None)
        return self.session.decode(request.prompt.tokens)

    def offered(self):
        """The names of the tools in the last request."""
        return [tool["function"]["name"] for tool in self.submitted[-1].get("tools", ())]

    def reset(self):
        self._held.close()
        self.puppet.before_pass, self.puppet.fault = lambda: None, None
        self.puppet.going.set()
        self.settle()
        self.say(None)
        self.lines.clear()
        self.submitted.clear()

    def settle(self):
        until(lambda: not (self.session.activity.running or self.session.activity.waiting))

    def close(self):
        self._held.close()
        self.puppet.going.set()
        self.server.close()
        self.worker.call(self.session.close).result()
        self.worker.close()

    def send(self, path, body=None, headers=None, method=None):
        """A connection that has sent its request. A header of None is left out."""
        connection = self._held.enter_context(closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)))
        headers = {name: it for name, it in ({"x-api-key": KEY} | (headers or {})).items() if it is not None}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, path, body=None, headers=None, method=None):
        with closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = text and response.headers["content-type"] == "application/json"
        return SimpleNamespace(
            status=response.status, headers=response.headers, text=text, json=is_json and json.loads(text)
        )

    def answer(self, path, body):
        response = self.call(path, body)
        assert response.status == 200, response.text
        return events(response.text) if body.get("stream") else response.json

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics").text)
        return {(sample.name, *sample.labels.values()): sample.value for it in families for sample in it.samples}

    def client(self, package, name, path=""):
        """An official client, which knows of no address or key but this server's."""
        with mock.patch.dict(os.environ, clear=True):
            return getattr(package, name)(
                base_url=self.server.url + path,
                api_key=KEY,
                max_retries=0,
                http_client=package.DefaultHttpxClient(trust_env=False),
            )
