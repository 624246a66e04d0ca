"""GGUF files with other keys or tensors than the converter gave them."""

import gguf

from moe_infinity.checkpoint.gguf.file import read_gguf
from moe_perf import llama_build


def vocabulary_file(name):
    """One of those that llama.cpp tests its own tokenizers on."""
    return llama_build.tree() / "models" / f"ggml-vocab-{name}.gguf"


def rewritten(path, folder, keys=(), tensors=()):
    """A float32 copy. A key is the architecture's, or begins with `tokenizer.`; None removes it."""
    file, copy = read_gguf([path]), folder / path.name
    writer, metadata = gguf.GGUFWriter(copy, file.architecture), dict(file.metadata)
    del metadata["general.architecture"]
    for key, value in dict(keys).items():
        metadata[key if key.startswith("tokenizer.") else f"{file.architecture}.{key}"] = value
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {name: tensor.weight().read() for name, tensor in file.tensors.items()}
    for name, values in (stored | dict(tensors)).items():
        writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy
