"""`mapper import-checkpoint`. That the weights mean the same as in MinkowskiEngine is in test_network_parity.py."""

import argparse
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from clouds import forest, open_product, write_las
from networks import foreign_state

import mapper
from mapper import InputError


@pytest.fixture(scope="module")
def state():
    return foreign_state("msenet14")


@pytest.fixture
def convert(tmp_path):
    def run(stored, name="model", key_map=None, **options):
        file = tmp_path / "weights.pt"
        file.write_bytes(stored) if isinstance(stored, bytes) else torch.save(stored, file)
        if key_map:
            (key_map, text) = tmp_path / "keys.toml", key_map
            key_map.write_text(text)
        summary = mapper.import_checkpoint(file, output=tmp_path / name, key_map=key_map, **options)
        return summary, (tmp_path / name / "weights.safetensors").read_bytes()

    return run


def test_an_imported_model_maps_in_its_units_with_no_uncertainty_and_says_so(convert, state, tmp_path, caplog):
    units = {"reg_center_targets": torch.tensor([[107.0, -900]]), "reg_scale_targets": torch.tensor([[1e-3, 1]])}
    summary, _ = convert(
        {"models": {"latest": state, "best_loss": state | units}, "run_config": argparse.Namespace(a=1)}
    )
    assert (summary.kind, summary.entry, summary.parameters) == ("msenet14", "best_loss", 14_447_870)
    mapper.map(write_las(tmp_path / "one.laz", forest(0, 81, 54)), model=tmp_path / "model", output=tmp_path / "map")
    product = open_product(tmp_path / "map")
    assert float(product.agb_mg_ha.max()) == pytest.approx(107, abs=0.1)
    assert 0 <= product.volume_m3_ha.min() <= product.volume_m3_ha.max() < 0.01
    assert all(product[f"agb_mg_ha_{end}"].isnull().all() for end in ("sd", "q05", "q95", "draws", "residual_sd"))
    assert "not calibrated" in caplog.text


def test_other_containers_and_renamed_keys_give_the_same_weights(convert, state):
    _, expected = convert(state)
    assert convert(safetensors.torch.save(state), "a")[1] == expected
    assert convert({"state_dict": {f"module.{key}": value for key, value in state.items()}}, "b")[1] == expected
    renamed = {key.replace("model.blocks.", "net.trunk."): value for key, value in state.items()}
    renamed["aux.weight"] = torch.ones(3)
    for number, text in enumerate(['"net.trunk." = "blocks."\n"aux." = ""', 'net.trunk = "blocks"\naux = ""']):
        assert convert(renamed, str(number), text)[1] == expected


def test_code_in_a_checkpoint_never_runs(convert, state, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    class Evaluated:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'sprung')!r}, 'w')",)

    assert convert({"models": {"latest": state}, "run_config": Evaluated()})[0].kind == "msenet14"
    with pytest.raises(InputError, match=r"weights\.pt"):
        convert({"models": {"latest": state}, "run_config": Trap()}, "other")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda s: b"not a checkpoint", {}, "is damaged"),
        (lambda s: safetensors.torch.save(s)[:-100], {}, "is damaged"),
        (lambda s: torch.nn.Linear(2, 2), {}, "holds no weights"),
        (lambda s: torch.nn.Linear(2, 2).state_dict(), {}, "is not a whole MSENet14"),
        (lambda s: s | {"model.extra": torch.ones(1)}, {}, "no place for: extra"),
        (lambda s: s | {"model.blocks.0.0.conv.kernel": torch.ones(27, 3, 64)}, {}, r"shape \(27, 3, 64\)"),
        (lambda s: s | {"model.final.linears.0.bias": torch.tensor([np.nan])}, {}, "not finite"),
        (lambda s: {k: v for k, v in s.items() if k != "reg_scale_targets"}, {}, "lacks reg_scale_targets"),
        (lambda s: {"models": {"latest": s}}, {"entry": "best"}, "no weights called 'best'"),
        (lambda s: s, {"target": "agb_mg_ha"}, "has 2 outputs"),
        (lambda s: s, {"key_map": '"trunk." = "blocks."'}, "starts with 'trunk.'"),
    ],
)
def test_a_damaged_or_foreign_checkpoint_gets_one_message(convert, state, change, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        convert(change(state), **options)
    assert not (tmp_path / "model/model.json").exists()


def test_a_flipped_byte_is_caught(convert, state, tmp_path):
    torch.save(state, tmp_path / "sound.pt")
    data = bytearray((tmp_path / "sound.pt").read_bytes())
    data[len(data) // 2] ^= 1
    with pytest.raises(InputError, match="is damaged"):
        convert(bytes(data))
