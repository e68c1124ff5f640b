"""Makes files of weights in other formats, each beside the values that its writer reads back from it.

Needs torch 2.13.0 and nvidia-modelopt 0.49.0.
"""

from collections import OrderedDict

import torch
from common import FIXTURES
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

folder = FIXTURES / "files"
folder.mkdir(exist_ok=True)
torch.manual_seed(0)

matrix = torch.randn(6, 8)
tensors = torch.nn.Linear(3, 2).state_dict() | OrderedDict(
    brain=matrix.bfloat16(),
    half=torch.nn.Parameter(matrix.half()),
    transposed=matrix.T,
    part=matrix[2:5, 1::3],
    scalar=torch.tensor(2.5),
    d2t=torch.tensor([0, -1, 2**40]),
    t2d=torch.tensor([True, False]),
)
torch.save(tensors, folder / "pytorch_model.bin")
save_file(
    {name: tensor.clone().contiguous() for name, tensor in tensors.items()}, folder / "pytorch-values.safetensors"
)

stored, values = {}, {}
packed, scale, overall = NVFP4QTensor.quantize(torch.randn(4, 64), 16)
stored |= {"a.weight": packed._quantized_data, "a.weight_scale": scale, "a.weight_scale_2": overall}
values["a.weight"] = packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
packed, scale = FP8QTensor.quantize(torch.randn(4, 64))
stored |= {"b.weight": packed._quantized_data, "b.weight_scale": scale, "b.input_scale": torch.tensor(1.0)}
values["b.weight"] = packed.dequantize(scale=scale)
blocks = {-1: 128, -2: 128}
packed, scale = FP8QTensor.quantize(torch.randn(2, 200) * torch.arange(200), block_sizes=blocks)
stored |= {"c.weight": packed._quantized_data, "c.weight_scale_inv": scale}
values["c.weight"] = packed.dequantize(scale=scale, block_sizes=blocks)
for name, tensors in (("quantized", stored), ("quantized-values", values)):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / f"{name}.safetensors")
