"""Model files with real headers and no weights."""

import gguf
import numpy as np


def write_gguf(path, *, context=4096, template=None, pooling=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_token_types([1, 1, 1])
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling])
    writer.add_token_list(["a", "b", "é"])
    if template:
        writer.add_chat_template(template)
    for name in ("first", "second"):
        writer.add_tensor(name, np.zeros((32, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_safetensors_folder(folder, context=2048):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(f'{{"max_position_embeddings": {context}}}')
    (folder / "model.safetensors").touch()
    return folder


def write_jan_model(jan, model_id, settings="", *, weights=None):
    folder = jan / "llamacpp/models" / model_id
    folder.mkdir(parents=True)
    if weights:
        (folder / "model.gguf").symlink_to(weights)
    else:
        write_gguf(folder / "model.gguf")
    path = folder / "model.yml"
    path.write_text(f"model_path: llamacpp/models/{model_id}/model.gguf\nname: A model\n{settings}")
    return path


def write_cached_repo(hub, repo):
    folder = hub / f"models--{repo.replace('/', '--')}"
    write_safetensors_folder(folder / "snapshots/abc")
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("abc")
