"""Writes a control vector as GGUF, for llama.cpp and repeng."""

from pathlib import Path

import gguf

from calibration_artifacts.profile import Profile, ProfileError


def write_gguf(profile: Profile, path: Path) -> None:
    """Write the profile's control vector, multiplied by its default alpha so that a scale of 1 matches it."""
    metadata, layers = profile.metadata, profile.get_layers("vector")
    if not layers:
        methods = ", ".join(metadata.methods)
        raise ProfileError(
            f"GGUF stores only a control vector, which has no gate; this profile has {methods}"
        )
    if 0 in layers:
        raise ProfileError(
            "the control vector includes layer 0, which llama.cpp rejects; create one from layer 1 or later"
        )
    alpha = metadata.get_enabled()["vector"].alpha
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", metadata.model.name)
    writer.add_uint32("controlvector.layer_count", len(layers))
    for layer in layers:
        direction = profile.rules["vector", layer].steering_vectors.sum(0) * alpha
        writer.add_tensor(f"direction.{layer}", direction.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
