"""The real models that tests use. Run as a script, it downloads them and converts the chat model to GGUF."""

import json
import os

from corpuscle.models import hub
from corpuscle.models.encoders.model_cache import DEFAULT_EMBEDDER
from corpuscle.schemas.settings.search import DEFAULT_RERANKER

PREFIXED_EMBEDDER = "intfloat/e5-small-v2"
TINY_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare_gguf():
    """Return the path of TINY_CHAT_MODEL as an 8-bit GGUF file, converting the safetensors on the first call."""
    source_directory = hub.locate_model(TINY_CHAT_MODEL)
    path = hub.get_cache_directory().parent / "corpuscle-tests" / source_directory.name / "SmolLM2-135M-Instruct.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
        _convert_to_gguf(source_directory, temporary_path)
        temporary_path.replace(path)
    return path


def _convert_to_gguf(source_directory, output_path):
    """Convert a Llama-architecture model. conda-forge's llama.cpp does not include convert_hf_to_gguf.py."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((source_directory / "config.json").read_text())
    writer = gguf.GGUFWriter(output_path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((source_directory / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special_tokens = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in special_tokens else "NORMAL"] for token in tokens])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(source_directory, load_merges=True).add_to_gguf(writer, quiet=True)

    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(source_directory / "model.safetensors").items():
        weights = tensor.float().numpy()
        if head_count := head_counts.get(name.split(".")[-2]):  # llama.cpp interleaves the rotary dimensions
            weights = weights.reshape(head_count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        data_type = gguf.GGMLQuantizationType["Q8_0" if weights.ndim == 2 else "F32"]
        gguf_name = tensor_names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(gguf_name, gguf.quantize(weights, data_type), raw_dtype=data_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    for name in (DEFAULT_EMBEDDER, DEFAULT_RERANKER, PREFIXED_EMBEDDER, TINY_CHAT_MODEL):
        hub.locate_model(name)
    prepare_gguf()
