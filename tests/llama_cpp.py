"""A Llama with a byte-level tokenizer as a float32 GGUF file, and llama.cpp's server for it.

python -m tests.llama_cpp MODEL_FOLDER FILE.gguf
"""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import gguf
from safetensors.torch import load_file


def convert(folder, path):
    """llama.cpp's own converter, which knows every model, is in neither its conda package nor `gguf`."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or {"rope_theta": config["rope_theta"], **(config.get("rope_scaling") or {})}
    assert (config["model_type"], rope.get("rope_type", "default")) == ("llama", "default")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, folder, config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for file in sorted(folder.glob("model*.safetensors")):
        for name, weight in load_file(file).items():
            if ".q_proj." in name or ".k_proj." in name:
                # Rotation pairs a head's two halves in transformers, and neighbouring rows in llama.cpp.
                weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, folder, size):
    core = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    tokens = [(f"[spare {i}]", gguf.TokenType.UNUSED) for i in range(size)]
    for text, i in core["model"]["vocab"].items():
        tokens[i] = text, gguf.TokenType.NORMAL
    for added in core["added_tokens"]:
        tokens[added["id"]] = added["content"], gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    texts, kinds = map(list, zip(*tokens, strict=True))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in core["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in json.dumps(core["pre_tokenizer"]) else "gpt-2")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges or ["[none] [none]"])  # llama.cpp wants one
    end = texts.index(json.loads((folder / "tokenizer_config.json").read_text("utf-8"))["eos_token"])
    writer.add_eos_token_id(end)
    writer.add_bos_token_id(end)
    writer.add_add_bos_token(False)
    writer.add_chat_template((folder / "chat_template.jinja").read_text("utf-8"))


@contextmanager
def llama_server(path, *flags):
    """Its URL, at once: a client waits for it as for any server that is starting. It computes in float32 throughout."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"llama-server --host 127.0.0.1 --port {port} --threads 1 -ctk f32 -ctv f32 --flash-attn off --offline"
    with Path(path).with_suffix(".log").open("w") as log:
        process = subprocess.Popen([*command.split(), "--model", str(path), *flags], stdout=log, stderr=log)
    try:
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    convert(*sys.argv[1:])
