"""Gateways on the loopback address, and callers of them."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest import mock

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from lit_reason import Predictor
from lit_reason.sampling.server import ServerSampler
from lit_reason.serve.app import make_app
from lit_reason.serve.backend import Backend
from lit_reason.serve.gateway import Gateway
from lit_reason.serve.listening import TimedConnection, listen, url_of
from lit_reason.workflows import serve as serving
from tests.tiny import lit_reason

FOR_EVER = 60  # a hold, in seconds, that only a full pack ends


class Caller:
    """The official client, which here never tries again."""

    def __init__(self, url, key="none"):
        self.url, self.client = url, openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)

    def ask(self, question, **fields):
        messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
        return self.client.chat.completions.create(model="any", messages=messages, **{"user": "me"} | fields)

    def together(self, questions, **fields):
        with ThreadPoolExecutor(len(questions)) as threads:
            return list(threads.map(lambda question: self.ask(question, **fields), questions))

    def metric(self, name, **labels):
        text = self.client.get(self.url.removesuffix("v1") + "metrics", cast_to=str)
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(each.value for each in samples if (each.name, each.labels) == (f"lit_reason_{name}", labels))


def content(reply):
    return reply.choices[0].message.content


def numbers_in(text):
    return re.findall(r"\d+", text)


def on(server, **flags):
    return ServerSampler(server.url, **{"route": "chat", "patience": 2} | flags)


@contextmanager
def gateway(sampler, size=3, hold=FOR_EVER, model="m", keys=(), max_requests=1024, max_body_bytes=9999, **settings):
    """The command's own parts in a thread, without the seconds that its parser takes."""
    with (
        Predictor(model, sampler=sampler, problems_per_prompt=size, device="cpu", **settings) as predictor,
        closing(Gateway(Backend(predictor._solver), hold)) as inner,
        listen("127.0.0.1", 0, True) as listener,
    ):
        app, caller = make_app(inner, keys, max_requests, max_body_bytes), Caller(url_of(listener))
        caller.queued = lambda: len(inner._waiting)  # `open_requests` also counts those whose body is on its way
        caller.gateway = inner
        config = uvicorn.Config(app, http=TimedConnection, lifespan="off", log_config=None, timeout_graceful_shutdown=5)
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield caller
        finally:
            server.should_exit = True
            thread.join()


def with_command(use, *flags, **named):
    """Run `lit-reason serve` here, and `use(caller, terminate)` beside it. Gives what that returns."""
    run, sent, used = serving.run_until_signalled, threading.Event(), []

    def terminate():
        if not sent.is_set():
            sent.set()
            os.kill(os.getpid(), signal.SIGTERM)

    def call(caller):
        caller.client.models.list()  # answered only once the signal has its handler
        try:
            return use(caller, terminate)
        finally:
            terminate()

    def beside(app, listener, greeting):
        with ThreadPoolExecutor(1) as thread:
            used.append(thread.submit(call, Caller(url_of(listener))))
            run(app, listener, greeting)

    with mock.patch.object(serving, "run_until_signalled", beside):
        lit_reason("serve", "--port=0", "--trainer.accelerator=cpu", *flags, **named)
    return used[0].result()
