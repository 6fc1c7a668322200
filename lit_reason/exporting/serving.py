"""The commands that serve an export with the prompt and the sampling of its evaluations, and the files they read."""

import json
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_reason.exporting.ollama import modelfile
from lit_reason.exporting.served_template import served_switches, served_template
from lit_reason.exporting.trained import Trained
from lit_reason.records import Message
from lit_reason.sampling.vllm_launch import LORA_RANKS
from lit_reason.terminal import printable

QUESTION = "YOUR QUESTION"
OWN_TASK = "If your own task class words the prompt, clients must word it so too."
URL, OLLAMA_URL = "http://127.0.0.1:8000/v1", "http://127.0.0.1:11434/v1"
_ADDRESS = ("--host", "127.0.0.1", "--port", "8000")  # vLLM would listen on every network
_TEMPLATE_FILE, _MODELFILE, _GGUF_FILE = "served_template.jinja", "Modelfile", "model.gguf"
_LEAST_PROMPT = 1024  # tokens
# vLLM's parsers of tool calls, by a text in the chat template. The first that matches holds.
_TOOL_PARSERS = {"<function=": "qwen3_coder", "<arg_key>": "glm47", "<tool_call>": "hermes", "<|channel|>": "openai"}
_OLLAMA_IMPORTS = ("llama", "qwen2", "gemma2", "gemma3", "phi3", "gpt_oss")  # any other goes through a GGUF file
_OLLAMA_NEW_ENGINE = "OLLAMA_NEW_ENGINE=1 ollama serve  # in a terminal of its own; the old engine reads other tokens"


@dataclass(frozen=True)
class Serving:
    """Each method for a server takes the export's folder, and gives lines for a shell."""

    trained: Trained
    base: str | None = None  # in place of the starting model's name

    @property
    def name(self) -> str:
        """What clients call the model. Ollama takes only such characters."""
        words = re.findall(r"[a-z0-9][a-z0-9.]*", Path(self.trained.source.base).name.lower()[:60])
        return "-".join([*words, "short"])

    @property
    def messages(self) -> list[Message]:
        return self.trained.encoder.as_sent(self.trained.chat(QUESTION)).messages

    @property
    def is_worded(self) -> bool:
        """Whether a client must send more than its question."""
        return self.messages != [{"role": "user", "content": QUESTION}]

    def write_files(self, folder: Path, adapter: bool) -> None:
        files = {_TEMPLATE_FILE: served_template(self.trained.encoder), _MODELFILE: not adapter and self._modelfile()}
        for name, text in files.items():
            if text:
                (folder / name).write_text(text, encoding="utf-8")

    def sections(self, folder: Path, adapter: bool, run: Path, adapter_folder: Path) -> dict[str, list[str]]:
        """By title. `run` is what a merged model was exported from, and `adapter_folder` is a place for its adapter."""
        if adapter:
            found = {"vLLM": self.vllm_adapter(folder)}
        else:
            found = {"vLLM": self.vllm(folder), "llama.cpp": self.llama_cpp(folder), "Ollama": self.ollama(folder)}
            if lines := self.vllm_adapter(adapter_folder):
                found["vLLM, as an adapter on the starting model"] = [self._exporting(run, adapter_folder), *lines]
        return {title: lines for title, lines in found.items() if lines}

    def vllm(self, folder: Path) -> list[str]:
        return [_line("vllm", "serve", folder, "--served-model-name", self.name, *self._vllm_flags(folder))]

    def vllm_adapter(self, folder: Path) -> list[str]:
        """Nothing for a run with no adapter, or for one on a 4-bit base, which vLLM does not build."""
        ranks = [weight.shape[0] for name, weight in self.trained.weights.items() if ".lora_A." in name]
        rank = next((each for each in LORA_RANKS if ranks and each >= max(ranks)), None)
        if self.trained.settings.nf4 or not rank:
            return []
        lora = "--enable-lora", "--max-lora-rank", rank, "--lora-modules", f"{self.name}={folder}"
        sampling = "--generation-config", folder  # or the starting model's would hold
        return [
            _line("vllm", "serve", self.base or self.trained.source.base, *lora, *sampling, *self._vllm_flags(folder))
        ]

    def llama_cpp(self, folder: Path) -> list[str]:
        encoder, protocol = self.trained.encoder, self.trained.config["eval"]
        flags = ["--model", folder / _GGUF_FILE, "--alias", self.name, *_ADDRESS, "--jinja"]
        flags += ["--ctx-size", self._context(), "--parallel", 1]  # more requests at once would share that context
        flags += ["--temp", protocol["temperature"], "--top-p", protocol["top_p"], "--samplers", "temperature;top_p"]
        if served_template(encoder):
            flags += ["--chat-template-file", folder / _TEMPLATE_FILE]
        if switches := served_switches(encoder):
            flags += ["--chat-template-kwargs", json.dumps(switches)]
        return [_conversion(folder), _line("llama-server", *flags)]

    def ollama(self, folder: Path) -> list[str]:
        if not self._modelfile():
            return []
        creating = "ollama", "create", self.name, "--file", folder / _MODELFILE
        if not self._ollama_imports():
            return [_conversion(folder), _line(*creating)]
        # Ollama knows a tokenizer by its `Split` pattern. Only the new engine then falls back on GPT-2's.
        tokenizer = self.trained.source.tokenizer
        splitting = str(tokenizer.backend_tokenizer.pre_tokenizer) if tokenizer.is_fast else ""
        starting = [_OLLAMA_NEW_ENGINE] if "ByteLevel" in splitting and "Split" not in splitting else []
        return [*starting, _line(*creating, "--quantize", "q8_0")]

    def request(self) -> str:
        """Ollama samples at 1 unless the request says otherwise."""
        body = {"model": self.name, "messages": self.messages}
        body |= {name: self.trained.config["eval"][name] for name in ("temperature", "top_p")}
        header = "Content-Type: application/json"
        return _line("curl", f"{URL}/chat/completions", "-H", header, "-d", json.dumps(body))

    def verification(self, run: Path) -> str:
        return _line("lit-reason", "verify", run, f"--sampler.urls={URL}", f"--sampler.model={self.name}")

    def _exporting(self, run: Path, folder: Path) -> str:
        trained = self.trained
        flags = ["--adapter", f"--strength={trained.strength}", f"--output={folder}"]
        if self.base or trained.settings.name != trained.config["policy"]["name"]:
            flags.append(f"--base={self.base or trained.settings.name}")
        return _line("lit-reason", "export", run, *flags)

    def _vllm_flags(self, folder: Path) -> list[Any]:
        encoder = self.trained.encoder
        flags: list[Any] = [*_ADDRESS, "--max-model-len", self._context()]
        if served_template(encoder):
            flags += ["--chat-template", folder / _TEMPLATE_FILE]
        if switches := served_switches(encoder):
            flags += ["--default-chat-template-kwargs", json.dumps(switches)]
        if self._always_thinks():
            flags += ["--reasoning-parser", "qwen3"]
        template = str(encoder.tokenizer.chat_template) if encoder.chat else ""
        if parser := next((name for mark, name in _TOOL_PARSERS.items() if mark in template), None):
            flags += ["--enable-auto-tool-choice", "--tool-call-parser", parser]
        return flags

    def _modelfile(self) -> str | None:
        if self.trained.uses_tools:
            return None
        protocol = self.trained.config["eval"]
        parameters = {"num_ctx": self._context(), "num_predict": self.trained.config["budget"]["eval_tokens"]}
        parameters |= {"temperature": protocol["temperature"], "top_p": protocol["top_p"]}
        parameters |= {"top_k": 0, "repeat_penalty": 1}  # Ollama turns these on, and no request can turn them off
        weights = "." if self._ollama_imports() else f"./{_GGUF_FILE}"
        stop_ids = sorted(self.trained.source.stop_ids)
        return modelfile(self.trained.encoder, weights, parameters, stop_ids, self._always_thinks())

    def _ollama_imports(self) -> bool:
        return self.trained.source.config.model_type in _OLLAMA_IMPORTS

    def _context(self) -> int:
        """Room for the limit on a reply, and for twice the longest prompt of a validation."""
        prompt = max([_LEAST_PROMPT, *(2 * row.prompt_tokens * row.prompt_size for row in self.trained.replies)])
        wanted = 1024 * math.ceil((prompt + self.trained.config["budget"]["eval_tokens"]) / 1024)
        return min(wanted, self.trained.source.context_window)

    def _always_thinks(self) -> bool:
        """A parser takes all of a reply with no `</think>` for thinking, and leaves the client no answer."""
        replies = [row.response for row in self.trained.replies if row.response and not row.truncated]
        is_token = "</think>" in self.trained.source.tokenizer.get_added_vocab()
        return bool(replies) and is_token and all("</think>" in reply for reply in replies)


def serving_text(trained: Trained, folder: Path, run: Path, *, adapter: bool = False, judged: bool = False) -> str:
    """For the end of a command. `judged` says that `run` is a folder of `compress`."""
    serving = Serving(trained)
    sections = serving.sections(folder, adapter, run, folder.with_name(f"{folder.name}-adapter"))
    blocks = {f"To serve it with {title}:": lines for title, lines in sections.items()}
    if serving.is_worded:
        blocks["It learned under this wording, so clients must use it too:"] = [serving.request()]
    if trained.has_own_task_class:
        blocks[OWN_TASK] = []
    if judged:
        blocks[f"To repeat the verdict on the server (Ollama's is {OLLAMA_URL}):"] = [serving.verification(run)]
    return printable("\n".join("\n  ".join([title, *lines]) for title, lines in blocks.items()))


def _conversion(folder: Path) -> str:
    flags = "--outtype", "q8_0", "--outfile", folder / _GGUF_FILE
    return _line("python", "llama.cpp/convert_hf_to_gguf.py", folder, *flags)


def _line(*words: object) -> str:
    """A path that starts with a dash would be read as a flag."""
    texts = (f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word) for word in words)
    return shlex.join(texts)
