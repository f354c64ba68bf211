"""Checkpoints that were quantized beforehand.

bitsandbytes ones end up as those that are quantized while loading. GPTQ and AWQ need compiled
libraries, so their layers are stood in for: packed weights, unpacked for each product.
"""

from __future__ import annotations

from typing import Any

import torch

from oomcast.agent import patching
from oomcast.agent.virtual_gpu.machine import machine
from oomcast.agent.virtual_gpu.tensor import storage_info
from oomcast.agent.virtual_gpu.tensor.storage_info import Layout

PACKED = ("gptq", "awq")


def patch(auto: Any) -> None:
    from transformers.quantizers.base import HfQuantizer

    class Packed(HfQuantizer):
        requires_calibration = False
        is_trainable = True

        def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
            return True

        def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
            pack(model, self.quantization_config)
            return model

        def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
            return model

    for method in PACKED:
        auto.AUTO_QUANTIZER_MAPPING[method] = Packed
        config = auto.AUTO_QUANTIZATION_CONFIG_MAPPING[method]
        patching.replace(config, "post_init", lambda config: None)  # it looks for the library

    @patching.wrap(HfQuantizer, "__init__")
    def _(original: Any, quantizer: Any, config: Any, **kwargs: Any) -> None:
        method = method_of(config)
        if method == "bitsandbytes":
            kwargs["pre_quantized"] = False
        elif method in PACKED:
            kwargs["pre_quantized"] = True
            machine.note("assumption", "packed", method=method.upper())
        elif kwargs.get("pre_quantized", True):
            machine.note("guess", "quantized", method=method)
        original(quantizer, config, **kwargs)


def method_of(config: Any) -> str:
    method = _settings(config).get("quant_method", "")
    return str(getattr(method, "value", method)).lower()


def _settings(config: Any) -> dict[str, Any]:
    return config if isinstance(config, dict) else vars(config) if config else {}


def pack(model: Any, config: Any) -> None:
    """Both methods pack the linear layers of the language model's blocks, and no others."""
    if method_of(config) not in PACKED:
        return
    settings = _settings(config)
    spared = [*(settings.get("modules_to_not_convert") or ()), "visual", "vision"]
    for name, module in list(model.named_modules()):
        in_block = any(part.isdigit() for part in name.split("."))
        if type(module) is torch.nn.Linear and in_block and not any(s in name for s in spared):
            parent, _, last = name.rpartition(".")
            layer = PackedLinear(module, settings.get("bits", 4), settings.get("group_size", 128))
            setattr(model.get_submodule(parent), last, layer)


class PackedLinear(torch.nn.Linear):
    def __init__(self, layer: Any, bits: int, group: int) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features = rows, columns = layer.in_features, layer.out_features
        self.bits, self.bias = bits, layer.bias
        groups = -(-rows // group) if group > 0 else 1
        for name, shape, dtype in (
            ("qweight", (rows * bits // 32, columns), torch.int32),
            ("qzeros", (groups, columns * bits // 32), torch.int32),
            ("scales", (groups, columns), layer.weight.dtype),
        ):
            self.register_buffer(name, torch.empty(shape, dtype=dtype, device="meta"))

    @property
    def weight(self) -> Any:
        """Adapters take their device and dtype from it."""
        return self.scales[:1, :1].expand(self.out_features, self.in_features)

    def forward(self, source: Any) -> Any:
        result = _Product.apply(source.to(self.scales.dtype), self)
        return (result if self.bias is None else result + self.bias).to(source.dtype)

    def unpack(self, dtype: Any) -> Any:
        layout = Layout.dense((self.in_features, self.out_features), dtype)
        return storage_info.make(layout, storage_info.gpu_of(self.qweight), "dequantize")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Any, layer: PackedLinear) -> Any:
        context.layer = layer
        return source @ layer.unpack(source.dtype)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient @ context.layer.unpack(gradient.dtype).T, None
