"""Converts the test models from safetensors to GGUF. llama.cpp's own converter would need PyTorch."""

import json

import gguf
import numpy as np

_BERT_HEADS = {"pooler.dense": "cls", "classifier": "cls.output"}


def convert(folder, target):
    config = _read_json(folder, "config.json")
    writer = gguf.GGUFWriter(target, config["model_type"])
    writer.add_name(target.stem)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    {"llama": _add_llama, "bert": _add_bert}[config["model_type"]](writer, folder, config)
    save(writer)


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_vocabulary(folder):
    """The tokens in order of id, the control tokens among them, and the merges as pairs."""
    tokenizer = _read_json(folder, "tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    controls = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    merges = [
        pair.split(" ") if isinstance(pair, str) else pair for pair in tokenizer["model"].get("merges", [])
    ]
    return sorted(ids, key=ids.get), controls, merges


def add_smollm_vocabulary(writer, tokens, controls, merges):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    _add_tokens(writer, tokens, controls)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)


def _add_tokens(writer, tokens, controls):
    writer.add_token_list(tokens)
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    writer.add_token_types([kinds[token in controls] for token in tokens])


def _add_llama(writer, folder, config):
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_chat_template(_read_json(folder, "tokenizer_config.json")["chat_template"])
    add_smollm_vocabulary(writer, *read_vocabulary(folder))
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for layer, part, values in _read_tensors(folder):
        if layer.endswith(("q_proj", "k_proj")):
            # The rows of a rotary pair are half a head apart here, and neighbours in llama.cpp.
            rows = np.arange(len(values)).reshape(-1, 2, head_size // 2)
            values = values[rows.transpose(0, 2, 1).ravel()]
        kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(f"{names[layer]}.{part}", gguf.quantize(values, kind), raw_dtype=kind)


def _add_bert(writer, folder, config):
    ranks = config["architectures"] == ["BertForSequenceClassification"]
    writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    writer.add_causal_attention(False)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_token_type_count(config["type_vocab_size"])
    _add_word_pieces(writer, folder)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for layer, part, values in _read_tensors(folder):
        layer = layer.removeprefix("bert.")
        if layer not in _BERT_HEADS:
            writer.add_tensor(f"{names[layer]}.{part}", values)
        elif ranks:
            writer.add_tensor(f"{_BERT_HEADS[layer]}.{part}", values)


def _add_word_pieces(writer, folder):
    tokens, controls, _ = read_vocabulary(folder)
    writer.add_tokenizer_model("bert")
    writer.add_bos_token_id(tokens.index("[CLS]"))
    writer.add_eos_token_id(tokens.index("[SEP]"))
    writer.add_sep_token_id(tokens.index("[SEP]"))
    writer.add_unk_token_id(tokens.index("[UNK]"))
    writer.add_pad_token_id(tokens.index("[PAD]"))
    writer.add_mask_token_id(tokens.index("[MASK]"))
    # WordPiece marks what continues a word; llama.cpp marks what begins one.
    marked = [token if token in controls else f"\u2581{token}".removeprefix("\u2581##") for token in tokens]
    _add_tokens(writer, marked, controls)


def _read_tensors(folder):
    """Layer, part and float32 values. The safetensors package cannot give bfloat16 to NumPy."""
    data = memoryview((folder / "model.safetensors").read_bytes())
    body = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(bytes(data[8:body])).items():
        if entry.get("dtype") in ("F32", "BF16"):
            start, end = entry["data_offsets"]
            stored = np.frombuffer(data[body + start : body + end], np.uint8)
            values = gguf.dequantize(stored, gguf.GGMLQuantizationType[entry["dtype"]])
            yield *name.rsplit(".", 1), values.reshape(entry["shape"])


def _read_json(folder, name):
    return json.loads((folder / name).read_bytes())
