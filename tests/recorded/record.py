"""Remake references.npz: what MinkowskiEngine and mamba-ssm give for seeded weights and simulated points.

Run it from the repository's root, in the environment that docs/benchmarks.md describes:

    PYTHONPATH=.:tests:benchmarks/peers python tests/recorded/record.py
"""

import json

import minkowski
import numpy as np
import torch
from networks import MAMBA_LAYER, RECORD, RECORDED_FOOTPRINTS, footprints, mamba_layer_input, scan_inputs, seeded_state

from mapper.models.network.designs import DESIGNS
from mapper.models.network.kernels.plain_scan import padded_scan


def loaded(module):
    module.load_state_dict(seeded_state(module))
    return module.eval()


@torch.no_grad()
def main():
    record = {}
    for kind in ("msenet14", "msenet50", "mamba"):
        network = loaded(minkowski.Network(kind))
        embeddings = torch.cat([network.embed([one]) for one in footprints(DESIGNS[kind], **RECORDED_FOOTPRINTS)])
        record[f"{kind}.layout"] = json.dumps({key: list(tensor.shape) for key, tensor in network.state_dict().items()})
        record[f"{kind}.embeddings"], record[f"{kind}.outputs"] = embeddings[:, ::16], network.head(embeddings)

    mamba, scan = minkowski.reference_mamba()
    layer = loaded(mamba(MAMBA_LAYER["channels"], use_fast_path=False))
    sequences = mamba_layer_input().split(MAMBA_LAYER["counts"])
    record["layer.means"] = torch.cat([layer(rows[None]).mean(dim=1) for rows in sequences])
    record["scan.rows"] = padded_scan(scan, scan_inputs(), MAMBA_LAYER["counts"])
    np.savez_compressed(RECORD, **record)


if __name__ == "__main__":
    main()
