"""MLX against plain transformers on the CPU, through the device check."""

import pytest

from ftpipe.inference import device_check
from ftpipe.inference.device_check import WrongDevice
from tests.support import tiny_model, write_rows

SHORT = "device=mlx", "data.eval_rows=0", "train.max_steps=1", "train.batch_size=1", "until=train"


@pytest.fixture(autouse=True)
def rows_longer_than_the_probe(pipeline, monkeypatch):
    monkeypatch.setattr(device_check, "LONGEST_PROBE", 64)
    write_rows(pipeline.data, [{"text": "qzx" * 130}])


@pytest.mark.parametrize(("method", "precision"), [("qlora", "bf16"), ("full", "fp16")])
def test_honest_rounding_passes(pipeline, tmp_path, method, precision):
    model = f"model.name={tiny_model(tmp_path / 'wide', hidden_size=64, intermediate_size=128)}"
    run = pipeline.run(*SHORT, model, f"method={method}", f"device.precision={precision}")
    assert run.record["training"]["device_checked_up_to"] > 390


def test_a_kernel_that_rounds_positions_stops_the_run(pipeline, monkeypatch):
    import mlx.core as mx

    rope = mx.fast.rope

    def rounding(x, *rest, offset=0, **options):
        places = (mx.arange(x.shape[-2]) + offset).astype(mx.bfloat16).astype(mx.int32).tolist()
        rows = [rope(x[..., at : at + 1, :], *rest, offset=place, **options) for at, place in enumerate(places)]
        return mx.concatenate(rows, -2)

    monkeypatch.setattr(mx.fast, "rope", rounding)
    with pytest.raises(WrongDevice, match=r"output of model\.layers\.0\.self_attn at positions 3"):
        pipeline.run(*SHORT)
