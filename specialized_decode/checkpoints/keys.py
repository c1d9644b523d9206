"""The keys of a `quantization_config` that change no weight's value, and the check of all others."""

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import InputError, UnsupportedError

# Which modules are quantized. A module is judged by the tensors that the file has for it.
_SELECTION = """
    block_name_to_quantize exclude_modules ignore ignored_layers inside_layer_modules lm_head
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_convert modules_to_not_convert
    outside_layer_modules quant_block_list supported_types targets to_quant_block_names
"""
# How the codes were found, and by whom.
_HISTORY = """
    act_group_aware amp autoround_version batch_size cache_block_outputs damp_auto_increment damp_percent
    dataset disable_opt_rtn enable_alg_ext enable_full_range enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input enable_torch_compile global_compression_ratio gradient_accumulate_steps iters
    low_cpu_mem_usage low_gpu_mem_usage lr meta minmax_lr model_file_base_name model_free model_name_or_path
    model_seqlen mse nblocks nsamples observer observer_kwargs pack_impl pad_token_id producer provider
    quant_library quant_method scale_dtype seed seqlen static_groups tokenizer
    true_sequential zp_dtype
"""
# Activations and the KV cache, which keep 16 bits here.
_ACTIVATIONS = """
    act_bits act_data_type act_dynamic act_group_size act_per_tensor act_sym activation_scheme
    input_activations kv_cache_deployment_supported kv_cache_quant_algo kv_cache_quantized_layers
    kv_cache_schema_version kv_cache_scheme static_attention_dtype static_attention_granularity
    static_kv_dtype static_kv_granularity
"""
# What another library should do once it has the file.
_RUNTIME = """
    backend dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length
    modules_to_fuse run_compressed use_cuda_fp16 use_exllama use_optimized_inference
"""
_HARMLESS = frozenset((_SELECTION + _HISTORY + _ACTIVATIONS + _RUNTIME).split())
_ROTATION = "the weights are rotated"
_MEANINGS = {
    **dict.fromkeys(("rotation", "rotation_config", "rotation_configs", "hadamard_config"), _ROTATION),
    "transform_config": "the weights are rotated or transformed",
    **dict.fromkeys(("sparsity_config", "moe_sparsity_config"), "the weights are sparse"),
    **dict.fromkeys(("adapter", "lora_rank"), "the weights have a low-rank correction"),
    "is_marlin_format": "the codes are in Marlin's order",
    "output_activations": "the layers' outputs are quantized",
    "pre_quant_scale": "the layers' inputs are rescaled",
}


class Keys:
    """One object of a config. Each key is either read or harmless, or else `finish` refuses it."""

    def __init__(self, fields: Any, place: str = "") -> None:
        if not isinstance(fields, Mapping):
            raise InputError(f"{_named(place.removesuffix('.'))} must be an object, not {fields!r:.40}")
        self._fields, self._place, self._read = fields, place, set[str]()

    def get(self, key: str, default: Any = None) -> Any:
        """A key's value, or the default where it is missing or null."""
        self._read.add(key)
        return default if (value := self._fields.get(key)) is None else value

    def skip(self, *keys: str) -> None:
        """Takes these keys to be harmless here."""
        self._read.update(keys)

    def one_of(self, key: str, allowed: Collection[Any], default: Any = None, meaning: str = "") -> Any:
        """A key's value, in lower case if it is text."""
        value = self.get(key, default)
        if (value := value.lower() if isinstance(value, str) else value) not in [*allowed]:
            wanted = " or ".join(str(each) for each in allowed if each is not None)
            raise self.refusal(key, meaning or f"only {wanted} can be loaded")
        return value

    def inner(self, key: str) -> "Keys":
        return Keys(self.get(key, {}), f"{self._place}{key:.80}.")

    def members(self, key: str) -> dict[str, "Keys"]:
        """The objects in an object, by their names."""
        inner = self.inner(key)
        return {name: inner.inner(name) for name in inner._fields}

    def refusal(self, key: str, meaning: str) -> UnsupportedError:
        return UnsupportedError(
            f"{_named(self._place + key[:80])} is {self._fields.get(key)!r:.60}: {meaning}"
        )

    def finish(self) -> None:
        """Refuses a key that has not been read, unless it is switched off."""
        for key, value in self._fields.items():
            if value and key not in self._read and key not in _HARMLESS:
                if key in _MEANINGS:
                    raise self.refusal(key, f"{_MEANINGS[key]}, which our kernels cannot run")
                raise self.refusal(key, "that key is not known; remove it if it changes no weight's value")


def _named(place: str) -> str:
    return f"the quantization_config's {place}" if place else "the quantization_config"
