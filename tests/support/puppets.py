"""Scripted models: GGUF files that the real llama-server runs, with its real template, parser and cache.

A puppet gives answer N once the prompt holds N tool results, and the last answer from then on. A cue
overrides that: from a message that holds its text until the next cue, it gives that cue's answer. The
chat template picks the answer, by the token that ends the prompt. The model itself is only a table
from each token to the next.

A puppet on a real model's template leaves that template as it is. There the model looks for the cues itself.
"""

import json
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from tests.support.conversion import add_smollm_vocabulary, read_vocabulary, save

TEMPLATE = Path(__file__).with_name("puppet.jinja").read_text()
# Enough of SmolLM2's tokens for prompts to have about their real length.
_VOCABULARY = 16_384
_PIECE_BYTES = 6
_HEAD_SIZE = 32


def build(tokenizer_folder, target, answers, cues):
    ids, controls, merges = _small_vocabulary(tokenizer_folder)
    successors = {}
    for number, answer in enumerate([*answers, *cues.values()]):
        opener = f"<|answer_{number}|>"
        controls.add(opener)
        ids[opener] = len(ids)
        chain = [ids[opener], *_add_pieces(_written(answer), ids), ids["<|im_end|>"]]
        successors.update(pairwise(chain))
    writer = gguf.GGUFWriter(target, "llama")
    add_smollm_vocabulary(writer, list(ids), controls, merges)
    settings = f"{{%- set last_answer = {len(answers) - 1} -%}}{{%- set cues = {json.dumps(list(cues))} -%}}"
    writer.add_chat_template(settings + TEMPLATE)
    _add_network(writer, len(ids), successors, ids["<|im_end|>"])
    save(writer)


def build_on_template(tokenizer_folder, target, template, script):
    """`script` maps cues to raw output. The model answers the last of those cues that the prompt holds."""
    ids, controls, merges = _small_vocabulary(tokenizer_folder)
    successors, openings = {}, {}
    for cue, output in script.items():
        # So that it is one token, wherever it stands.
        controls.add(cue)
        ids[cue] = len(ids)
        chain = [*_add_pieces(output, ids), ids["<|im_end|>"]]
        successors.update(pairwise(chain))
        openings[ids[cue]] = chain[0]
    writer = gguf.GGUFWriter(target, "llama")
    add_smollm_vocabulary(writer, list(ids), controls, merges)
    writer.add_chat_template(template)
    _add_network(writer, len(ids), successors, ids["<|im_end|>"], openings)
    save(writer)


def _small_vocabulary(tokenizer_folder):
    tokens, controls, merges = read_vocabulary(tokenizer_folder)
    ids = {token: id for id, token in enumerate(tokens[:_VOCABULARY])}
    return ids, controls, [pair for pair in merges if "".join(pair) in ids]


def _written(answer):
    calls = [
        f'<tool_call>{{"name": "{use.name}", "arguments": {use.json}}}</tool_call>' for use in answer.calls
    ]
    return (f"<think>{answer.reasoning}</think>" if answer.reasoning else "") + answer.text + "".join(calls)


def _add_pieces(text, ids):
    """Cuts the text into tokens that nothing else uses, so that each has one successor."""
    alphabet = bytes_to_unicode()
    rest = "".join(alphabet[byte] for byte in text.encode())
    chain = []
    while rest:
        assert rest not in ids, f"A puppet needs each answer to be longer or more unusual than {text!r}."
        sizes = range(_PIECE_BYTES, len(rest) - _PIECE_BYTES)
        fitting = (n for n in sizes if rest[:n] not in ids and rest[n:] not in ids and rest[:n] != rest[n:])
        size = next(fitting, len(rest))
        chain.append(ids.setdefault(rest[:size], len(ids)))
        rest = rest[size:]
    return chain


def _add_network(writer, vocabulary, successors, end, openings=()):
    """Each scripted token has a dimension of its own, which the one block passes on unchanged."""
    width = ((len(successors) + 2 * len(openings)) // _HEAD_SIZE + 1) * _HEAD_SIZE
    dimensions = np.zeros(vocabulary, int)
    dimensions[[*successors, *openings]] = range(1, len(successors) + len(openings) + 1)
    output = np.zeros((vocabulary, width), np.float16)
    output[[end, *successors.values()], range(len(successors) + 1)] = 10
    inward = ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
    block = {name: np.zeros((_HEAD_SIZE, width), np.float32) for name in inward}
    block |= {name: np.zeros((width, _HEAD_SIZE), np.float32) for name in ("attn_output", "ffn_down")}
    for rank, cue in enumerate(openings):
        # Every token attends to the highest cue, by the part of the head that position hardly turns.
        seen = dimensions[cue] + len(openings)
        block["attn_q"][-1], block["attn_k"][-1, dimensions[cue]] = 1, 8 * (rank + 1)
        block["attn_v"][rank, dimensions[cue]], block["attn_output"][seen, rank] = 1, width**-0.5
        # After an unscripted token, that outweighs the end; within an answer, it does not.
        output[openings[cue], [0, seen]] = 7, 7
    writer.add_tensor("token_embd.weight", np.eye(width, dtype=np.float16)[dimensions])
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name, weights in block.items():
        writer.add_tensor(f"blk.0.{name}.weight", weights)
    writer.add_rope_freq_base(1e12)
    writer.add_block_count(1)
    writer.add_context_length(131_072)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(_HEAD_SIZE)
    writer.add_head_count(1)
    writer.add_key_length(_HEAD_SIZE)
    writer.add_value_length(_HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
