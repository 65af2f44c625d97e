import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from corpuscle.agent.json_schemas import build_object_schema, build_string_schema
from corpuscle.models import hub
from corpuscle.models.chat import cpu_kernels, llama_decoder, local_model
from corpuscle.models.chat.local_model import LocalChatModel
from corpuscle.models.chat.transformers_decoder import TransformersDecoder
from corpuscle.schemas.errors import UnavailableError
from tests.support.models import TINY_CHAT_MODEL

SCHEMA = build_object_schema({"answer": build_string_schema(40)})
MESSAGES = [{"role": "user", "content": "Évidence: the deposit is $4,318,905 in cash.\nHow much is the deposit?"}]


@pytest.fixture(autouse=True)
def cpu_without_bf16(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "has_native_bf16", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with torch.inference_mode():
        yield


@pytest.fixture(scope="module")
def model_directory():
    return hub.locate_model(TINY_CHAT_MODEL)


@pytest.fixture(scope="module")
def reference(model_directory):
    """The prompt's tokens, and the log-probabilities that transformers computes for them in float32."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    tokens = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    with torch.inference_mode():
        return tokens, model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def compute_divergence(logits, expected):
    return float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).max())


@pytest.mark.parametrize(("row_count", "has_bias"), [(1, False), (3, True), (9, True)])
def test_linear_kernel_matches_float32(monkeypatch, row_count, has_bias):
    monkeypatch.setattr(cpu_kernels, "_CACHE_BLOCK_ELEMENTS", 500)
    torch.manual_seed(0)
    inputs = torch.randn(1, row_count, 48).bfloat16().float()
    weight = torch.randn(37, 48).bfloat16()
    bias = torch.randn(37) if has_bias else None
    expected = torch.nn.functional.linear(inputs, weight.float(), bias)
    torch.testing.assert_close(cpu_kernels.apply_linear_in_float32(inputs, weight, bias), expected, atol=0.1, rtol=0)


def test_llama_decoder_prefill_matches_transformers_float32(model_directory, reference):
    tokens, expected = reference
    assert llama_decoder.is_supported(model_directory)
    decoder = llama_decoder.LlamaDecoder(model_directory)
    assert decoder.encode_chat(MESSAGES) == tokens
    logits = decoder.compute_logits(tokens, len(tokens))
    torch.testing.assert_close(logits.log_softmax(-1), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("backend", ["llama", "llama-bf16", "transformers"])
def test_decoding_after_cache_truncation_matches_float32(monkeypatch, model_directory, reference, backend):
    tokens, expected = reference
    monkeypatch.setattr(cpu_kernels, "has_native_bf16", lambda: backend == "llama-bf16")
    is_llama = backend.startswith("llama")
    decoder = llama_decoder.LlamaDecoder(model_directory) if is_llama else TransformersDecoder(model_directory, "cpu")
    decoder.compute_logits([*tokens[:-8], 100, 200, 300], 1)
    decoder.truncate_cache(len(tokens) - 8)
    logits = torch.cat([decoder.compute_logits(tokens[-8:-1], 7), decoder.compute_logits(tokens[-1:], 1)])
    assert compute_divergence(logits, expected[-8:]) < 0.05


def test_drafts_and_prefill_batches_do_not_change_the_reply(monkeypatch):
    model = LocalChatModel(TINY_CHAT_MODEL, None)
    compute_logits = model._decoder.compute_logits
    passes = []
    monkeypatch.setattr(model._decoder, "compute_logits", lambda *args: passes.append(args) or compute_logits(*args))
    reply = model.complete(MESSAGES, SCHEMA, 40)
    assert "4,318,905" in json.loads(reply.text)["answer"]
    pass_count = len(passes)
    monkeypatch.setattr(local_model, "_DRAFT_TOKENS", 0)
    assert model.complete(MESSAGES, SCHEMA, 40) == reply
    assert pass_count < len(passes) - pass_count
    monkeypatch.setattr(local_model, "_PREFILL_BATCH_TOKENS", 16)
    assert LocalChatModel(TINY_CHAT_MODEL, None).complete(MESSAGES, SCHEMA, 40) == reply


def save_random_model(directory, tokenizer_directory, model_type, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 49152}
    config = AutoConfig.for_model(model_type, num_attention_heads=2, num_key_value_heads=1, **sizes, **options)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_directory / name, directory / name)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attention_bias": True}),
        ("qwen2", {}),
        ("gemma2", {"sliding_window": 8, "head_dim": 16}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_other_architectures_run_through_transformers(tmp_path, model_directory, model_type, options):
    save_random_model(tmp_path, model_directory, model_type, **options)
    assert not llama_decoder.is_supported(tmp_path)
    model = LocalChatModel(str(tmp_path), None)
    schema = build_object_schema({"answer": build_string_schema(8)})
    reply = model.complete(MESSAGES, schema, 60)
    assert list(json.loads(reply.text)) == ["answer"]
    assert model.complete(MESSAGES, schema, 60) == reply  # from the cached prefix


def test_cache_key_changes_with_the_weights(tmp_path, model_directory):
    save_random_model(tmp_path, model_directory, "llama")
    cache_key = LocalChatModel(str(tmp_path), None).cache_key
    assert LocalChatModel(str(tmp_path), None).cache_key == cache_key
    save_random_model(tmp_path, model_directory, "llama", mlp_bias=True)
    assert LocalChatModel(str(tmp_path), None).cache_key != cache_key


def test_damaged_weights_give_one_line(tmp_path, model_directory):
    shutil.copytree(model_directory, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    (tmp_path / "model" / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(UnavailableError, match="does not load as a chat model"):
        LocalChatModel(str(tmp_path / "model"), None)
