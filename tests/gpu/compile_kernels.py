"""Compile, without a GPU, what the networks launch. Prints each kernel's target, shared memory and matrix unit."""

import torch
import triton
from networks import CPU, footprints, seeded_network
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mapper.models.network.batch import Batch
from mapper.models.network.designs import DESIGNS
from mapper.models.network.kernels.gpu import GpuKernels

POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32"}
seen = set()


def compile_instead(kernel, *arguments, grid, warmup, num_warps=4, num_stages=3, **keywords):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    # Launches that differ only in how many blocks they loop over give the same code.
    variant = {name: value for name, value in constants.items() if name not in ("INPUTS", "OUTPUTS", "WIDTH")}
    if (key := (kernel.__name__, *variant.items())) in seen:
        return
    seen.add(key)
    types = {name: POINTERS[value.dtype] for name, value in values.items() if isinstance(value, torch.Tensor)}
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    pointers = [p.num for p in kernel.params if p.name in types and not p.do_not_specialize_on_alignment]
    aligned = {(number,): [["tt.divisibility", 16]] for number in pointers}
    for capability in (80, 90):
        source, options = (
            ASTSource(kernel, signature, constants, aligned),
            {"num_warps": num_warps, "num_stages": num_stages},
        )
        built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert built.asm["cubin"]
        products = next((unit for unit in ("wgmma", "mma") if f"{unit}." in built.asm["ptx"]), "none")
        print(kernel.__name__, f"sm_{capability}", built.metadata.shared, products)


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead
    for kind in ("mamba", "mamba-small"):
        kernels = GpuKernels()
        seeded_network(DESIGNS[kind]).fold(kernels)(kernels, Batch(footprints(DESIGNS[kind]), CPU))
