"""Small GGUF files, written by the `gguf` package."""

from gguf import GGUFValueType, GGUFWriter


def write_gguf(path, metadata=None, tensors=None, architecture="llama", **options):
    writer = GGUFWriter(path, architecture, **options)
    for key, value in (metadata or {}).items():
        kind = GGUFValueType.UINT32 if key.endswith("_id") else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
