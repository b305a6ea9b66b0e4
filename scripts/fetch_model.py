"""Gets a GGUF file for scripts/local-model, and prints its path.

Usage: fetch_model.py DIRECTORY MODEL, where an empty MODEL means the best default to be had.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

# The best first. Some mirrors of Hugging Face carry only the last.
DEFAULTS = (
    "Qwen/Qwen2.5-Coder-1.5B-Instruct-GGUF/qwen2.5-coder-1.5b-instruct-q4_k_m.gguf",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF/smollm2-1.7b-instruct-q4_k_m.gguf",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
)

# The models that can be converted: llama.cpp's architecture, and its name for how text is split.
CONVERTIBLE = {
    "SmolLM2": ("llama", "smollm"),
    "granite-4.0-350m": ("granite", "dbrx"),
}


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr)


def download_json(repository: str, name: str) -> Any:
    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())


def add_shape(writer: Any, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    if writer.arch == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def chat_template(repository: str) -> str:
    template: str | None = download_json(repository, "tokenizer_config.json").get("chat_template")
    return template or Path(hf_hub_download(repository, "chat_template.jinja")).read_text("utf-8")


def add_tokenizer(writer: Any, repository: str, splitting: str, config: dict[str, Any]) -> None:
    tokenizer = download_json(repository, "tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    merges = tokenizer["model"]["merges"]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template(repository))


def as_llama(name: str, tensor: Any) -> dict[str, Any]:
    """Granite has other names for the feed-forward matrices, and keeps two of them as one."""
    joined = "shared_mlp.input_linear"
    if joined not in name:
        return {name.replace("shared_mlp.output_linear", "mlp.down_proj"): tensor}
    gate, up = np.split(tensor, 2)
    return {name.replace(joined, "mlp.gate_proj"): gate, name.replace(joined, "mlp.up_proj"): up}


def add_weights(writer: Any, path: str, config: dict[str, Any]) -> None:
    """Reads safetensors directly: its own library needs torch for bfloat16."""
    file = np.memmap(path, mode="r")
    data_start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    entries = json.loads(file[8:data_start].tobytes())
    entries.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_heads = {
        "q_proj": config["num_attention_heads"],
        "k_proj": config["num_key_value_heads"],
    }

    for name, entry in entries.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}; only BF16 weights can be converted")
        start, end = (data_start + offset for offset in entry["data_offsets"])
        # A bfloat16 is the upper half of a float32.
        bits = np.asarray(file[start:end]).view("<u2").astype(np.uint32) << 16
        tensor = bits.view(np.float32).reshape(entry["shape"])
        if heads := rotary_heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows together, not a head's two halves.
            halves = tensor.reshape(heads, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim == 2 else "F32"]
        for part, values in as_llama(name, tensor).items():
            target = names.get_name(part, try_suffixes=(".weight",))
            writer.add_tensor(target, gguf.quantize(values, kind), raw_dtype=kind)


def convert(repository: str, target: Path) -> None:
    known = [how for name, how in CONVERTIBLE.items() if name.lower() in repository.lower()]
    if not known:
        raise ValueError("it cannot be converted; name a file as OWNER/REPOSITORY/FILE.gguf")
    architecture, splitting = known[0]
    config = download_json(repository, "config.json")
    weights = hf_hub_download(repository, "model.safetensors")
    say(f"Converting {repository} to 8-bit GGUF")
    partial = target.with_suffix(".partial")
    writer: Any = gguf.GGUFWriter(partial, architecture)
    add_shape(writer, config)
    add_tokenizer(writer, repository, splitting, config)
    add_weights(writer, weights, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(target)


def fetch(model: str, target: Path) -> None:
    parts = model.split("/", 2)
    if len(parts) == 3 and all(parts) and model.endswith(".gguf"):
        downloaded = hf_hub_download("/".join(parts[:2]), parts[2])
        target.unlink(missing_ok=True)
        target.symlink_to(downloaded)
    elif len(parts) == 2 and not model.endswith(".gguf"):
        convert(model, target)
    else:
        raise ValueError("it is not a file here, nor OWNER/REPOSITORY[/FILE.gguf]")


def main(directory: Path, chosen: str) -> int:
    directory.mkdir(parents=True, exist_ok=True)
    paths = {
        model: directory / (model.replace("/", "--").removesuffix(".gguf") + ".gguf")
        for model in ([chosen] if chosen else DEFAULTS)
    }
    # One that is already here comes first, so that later starts need no network.
    for model in sorted(paths, key=lambda name: not paths[name].exists()):
        try:
            if not paths[model].exists():
                say(f"Fetching {model}")
                fetch(model, paths[model])
        except Exception as error:  # The hub's client raises those of several HTTP libraries.
            say(f"Cannot get {model}: {' '.join(str(error).split())}")
            continue
        if not chosen and model != DEFAULTS[0]:
            say(f"Falling back to {model}. To insist, set REPRISE_LOCAL_MODEL={DEFAULTS[0]}")
        print(paths[model])
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
