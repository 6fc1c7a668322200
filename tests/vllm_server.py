"""A stand-in for `vllm serve` 0.35.0 on loopback, for the faults, replicas and flags that would each cost a real start.

It generates with plain transformers from what it was sent, and heeds only temperature, seed and stop tokens.
It refuses work on memory that is asleep (vLLM would queue it for ever). A function's parameters are a route's fields.
"""

import copy
import functools
import hashlib
import inspect
import itertools
import json
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

_FUSED = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")
_FUSED |= dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj")
_FLAGS = {
    "dtype": torch.float32,
    "quantization": None,
    "logprobs_mode": "raw_logprobs",
    "enable_sleep_mode": False,
    "enable_lora": False,
    "max_lora_rank": 16,
    "max_model_len": 2048,
    "tensor_parallel_size": 1,
    "data_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "lora_target_modules": None,
    "override_max_new_tokens": None,
    "VLLM_SERVER_DEV_MODE": False,
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": False,
    "VLLM_SKIP_MODEL_NAME_VALIDATION": False,
}
# path: (method, where its fields are, the variable that turns it on)
_DEV, _LORA = "VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_ROUTES = {
    **dict.fromkeys(["/version", "/v1/models"], ("GET", "query", None)),
    "/v1/completions": ("POST", "body", None),
    **dict.fromkeys(["/v1/load_lora_adapter", "/v1/unload_lora_adapter"], ("POST", "body", _LORA)),
    **dict.fromkeys(["/server_info", "/is_sleeping", "/weight_info"], ("GET", "query", _DEV)),
    **dict.fromkeys(["/sleep", "/wake_up", "/pause", "/resume", "/reset_prefix_cache"], ("POST", "query", _DEV)),
    **dict.fromkeys(["/collective_rpc", "/update_weight_version", "/weight_checker"], ("POST", "body", _DEV)),
}


class Refusal(Exception):
    pass


def _need(condition, status, message):
    if not condition:
        raise Refusal(status, message)


@functools.cache
def _read_model(folder, dtype):
    """Also whether vLLM builds it untied, as it does if the checkpoint has a copy of a tied head."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model, model.config.tie_word_embeddings and "lm_head.weight" in load_file(Path(folder, "model.safetensors"))


class VllmServer:
    """`log` holds each request's (path and query, body). `before(path)` runs before each, to inject a fault."""

    def __init__(self, folder, **flags):
        assert flags.keys() <= _FLAGS.keys()
        self.name, self.flags, self.log, self.before = str(folder), _FLAGS | flags, [], lambda path: None
        self.deaf = False  # it says yes to new weights, and keeps the ones it had
        self._start, self._untied = _read_model(folder, self.flags["dtype"])
        self._lock = threading.Lock()
        self.restart()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.vllm, self.url = self, f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        self.model, self.adapters, self._newest, self._prefixes = copy.deepcopy(self._start), {}, None, {}
        self.label, self.asleep, self.paused = "default", set(), False
        if self._untied and self.flags["pipeline_parallel_size"] > 1:  # the last stage has no embedding to tie it to
            self.model.lm_head.weight = copy.deepcopy(self.model.lm_head.weight)

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def bodies(self, path):
        return [body for logged, body in self.log if logged == path]

    def answer(self, method, target, body):
        url = urlsplit(target)
        with self._lock, torch.no_grad():
            self.log.append((target, body))
            self.before(url.path)
            wanted, place, variable = _ROUTES.get(url.path, (None, None, None))
            if not wanted or (variable and not self.flags[variable]):
                return 404, {"detail": "Not Found"}
            try:
                _need(method == wanted, 405, "Method Not Allowed")
                fields, stray = (body, url.query) if place == "body" else (dict(parse_qsl(url.query)), body)
                _need(not stray, 400, f"its fields belong in the {place}")
                route = getattr(self, f"_{url.path.rpartition('/')[2]}")
                try:
                    inspect.signature(route).bind(**fields)
                except TypeError as error:
                    raise Refusal(400, str(error)) from error
                return 200, route(**fields)
            except Refusal as refusal:
                return refusal.args[0], {"error": {"message": refusal.args[1], "code": refusal.args[0]}}

    def _version(self):
        return {"version": "0.35.0"}

    def _models(self):
        base = {"id": self.name, "root": self.name, "parent": None, "max_model_len": self.flags["max_model_len"]}
        return {"data": [base, *({"id": name, "parent": self.name, "max_model_len": None} for name in self.adapters)]}

    def _server_info(self, config_format="text"):
        def chosen(*names):
            return {name: self.flags[name] for name in names}

        model = chosen("logprobs_mode", "enable_sleep_mode", "max_model_len") | {"dtype": str(self.flags["dtype"])}
        model |= {"model": self.name, "revision": None, "model_weights": ""}
        lora = chosen("max_lora_rank") | {"target_modules": self.flags["lora_target_modules"]}
        config = {
            "model_config": model | chosen("quantization") | {"word_embeddings_untied_by_checkpoint": self._untied},
            "parallel_config": chosen("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size"),
            "lora_config": lora if self.flags["enable_lora"] else None,
        }
        variables = chosen(*filter(str.isupper, self.flags))
        return {"vllm_config": config if config_format == "json" else str(config), "vllm_env": variables}

    def _is_sleeping(self):
        return {"is_sleeping": self.paused or bool(self.asleep)}

    def _sleep(self, level="1"):
        _need(self.flags["enable_sleep_mode"], 500, "there is no sleep mode")
        self.asleep, self.paused, self._prefixes = {"weights", "kv_cache"}, True, {}
        if level == "2":
            for weight in self.model.parameters():
                weight.zero_()
        return {"status": "sleeping", "level": int(level)}

    def _wake_up(self, tags=None):
        self.asleep -= {tags} if tags else {"weights", "kv_cache"}
        self.paused = bool(self.asleep)
        return {"status": "sleeping" if self.asleep else "awake", "tags": tags and [tags]}

    def _pause(self, mode="abort"):
        self.paused, self._prefixes = True, {}
        return {"status": "paused"}

    def _resume(self):
        _need(not self.asleep, 500, "resumed with memory asleep")
        self.paused = False
        return {"status": "resumed"}

    def _reset_prefix_cache(self, reset_running_requests="false", reset_external="false"):
        self._prefixes = {}
        return {"success": True}

    def _collective_rpc(self, method, kwargs):
        _need(method == "reload_weights" and kwargs.keys() == {"weights_path"}, 500, "no such method")
        _need("weights" not in self.asleep, 500, "the weights are asleep")
        files = list(Path(kwargs["weights_path"]).glob("*.safetensors"))
        _need(files, 500, f"Cannot find any model weights with `{kwargs['weights_path']}`")
        sent = {name: weight for file in files for name, weight in load_file(file).items()}
        _need(sent.keys() <= self.model.state_dict().keys(), 500, "There is no module or parameter named")
        for name, weight in self.model.named_parameters():
            weight.copy_(weight if self.deaf else sent.get(name, weight))  # one that is left out gets only a warning
        return {"results": [None] * self.flags["tensor_parallel_size"]}

    def _update_weight_version(self, new_version):
        self.label = new_version
        return {"success": True, "new_version": new_version}

    def _weight_info(self):
        return {"weight_version": self.label}

    def _weight_checker(self, action):
        _need(action == "checksum" and "weights" not in self.asleep, 500, "cannot read the weights")
        held, size = {}, self.flags["tensor_parallel_size"]
        for name, weight in self.model.named_parameters():
            *owner, layer, leaf = name.split(".")
            wrapper = ["base_layer"] if self.flags["enable_lora"] and layer.endswith("proj") else []
            stored = ".".join([*owner, _FUSED.get(layer, layer), *wrapper, leaf])
            shards = [weight] * size if "norm" in layer else weight.chunk(size, int(layer in ("o_proj", "down_proj")))
            for rank, shard in enumerate(shards):
                digest = held.setdefault(f"dp0:pp0:pcp0:tp{rank}:{stored}", hashlib.sha256())
                digest.update(shard.detach().contiguous().view(torch.uint8).numpy().tobytes())
        return {"checksums": {key: digest.hexdigest() for key, digest in held.items()}}

    def _load_lora_adapter(self, lora_name, lora_path, load_inplace=False):
        _need(self.flags["enable_lora"] and "weights" not in self.asleep, 500, "LoRA is not enabled, or is asleep")
        _need(load_inplace or lora_name not in self.adapters, 400, f"{lora_name} has already been loaded.")
        _need(Path(lora_path, "adapter_config.json").is_file(), 404, f"No adapter found for {lora_path}")
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        _need(config["r"] <= self.flags["max_lora_rank"], 500, "LoRA rank is greater than max_lora_rank")
        start = config["init_lora_weights"]
        plain = start in (True, False, "gaussian", "eva", "orthogonal", "mica", "lora_ga") and config["bias"] == "none"
        _need(plain, 500, f"vLLM does not support init_lora_weights={start!r}, or a bias")
        sent, adapted = load_file(Path(lora_path, "adapter_model.safetensors")), copy.deepcopy(self.model)
        _need(all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in sent), 500, "unsupported LoRA weight")
        wrapped = tuple(f"{layer}.lora_A.weight" for layer in self.flags["lora_target_modules"] or [""])
        for name in (name for name in sent if name.endswith(wrapped)):
            weight = adapted.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", ""))
            weight += sent[name.replace("lora_A", "lora_B")] @ sent[name] * config["lora_alpha"] / config["r"]
        self._newest = self.adapters[lora_name] = (self._newest or self.model) if self.deaf else adapted
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def _unload_lora_adapter(self, lora_name):
        _need(self.adapters.pop(lora_name, None), 404, f"The lora adapter '{lora_name}' cannot be found.")
        return f"Success: LoRA adapter '{lora_name}' removed successfully."

    def _completions(self, prompt, model, max_tokens, seed, temperature, logprobs, stop_token_ids, **_):
        known = model in (None, self.name, *self.adapters) or self.flags["VLLM_SKIP_MODEL_NAME_VALIDATION"]
        _need(known, 404, f"The model `{model}` does not exist.")
        _need(not self.paused, 503, "generation is paused")
        served, stops = model if model in self.adapters else self.name, set(stop_token_ids)
        max_tokens = min(max_tokens, self.flags["override_max_new_tokens"] or max_tokens)
        generator, tokens, scores = torch.Generator().manual_seed(seed), [], []
        while len(tokens) < max_tokens and not stops.intersection(tokens[-1:]):
            logits = self._logits(served, (*prompt, *tokens)) / (temperature or 1)
            drawn = logits.softmax(0).multinomial(1, generator=generator) if temperature else logits.argmax()
            tokens.append(drawn.item())
            scores.append(logits.log_softmax(0)[tokens[-1]].item())
        spans = [{"version": self.label, "start": 0, "end": len(tokens)}]
        choice = {
            "index": 0,
            "text": "never to be read",
            "finish_reason": "stop" if tokens[-1] in stops else "length",
            "logprobs": None if logprobs is None else {"token_logprobs": scores},
            "token_ids": tokens,
            "prompt_token_ids": prompt,
            "weight_versions": spans,
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        return {"model": served, "choices": [choice], "usage": usage}

    def _logits(self, served, tokens):
        """Like vLLM's prefix cache, this one knows an adapter's name and nothing of the weights."""
        if (served, tokens) not in self._prefixes:
            model = self.adapters.get(served, self.model)
            self._prefixes[served, tokens] = model(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1].float()
        return self._prefixes[served, tokens]


class _Http(ThreadingHTTPServer):
    request_queue_size, block_on_close = 512, False


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.vllm.answer(self.command, self.path, json.loads(sent or "{}"))
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        with suppress(ConnectionError):  # the client has given up
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def servers():
    """Gives a function that starts a server as docs/servers.md does, but for the changes given."""
    documented = {"logprobs_mode": "processed_logprobs", _DEV: True}
    with ExitStack() as stack:

        def start(folder, lora=False, **changes):
            flags = documented | {"enable_lora": lora, _LORA: lora} | changes
            return stack.enter_context(closing(VllmServer(folder, **flags)))

        yield start


def at(path, count, action):
    """A `before` that acts once, ahead of the count-th request for a path."""
    counter = itertools.count(1)
    return lambda asked: asked == path and next(counter) == count and action()
