import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ftpipe import InputError
from ftpipe.backends.torch.methods import osft
from ftpipe.methods.osft import frozen_rank
from ftpipe.training.checkpoints import WEIGHTS
from ftpipe.training.step_plan import FAST_PATHS, ExecutionOptions
from tests.backends.loaded import ARCHITECTURES, assert_same, check, gradients_of, load, plain_answer, sequences
from tests.planning import sft_plan
from tests.support import tiny_model
from tests.training.test_resume import at_step, crash

OSFT = {"name": "osft"}
TOKENS = torch.arange(3, 43)[None]
# Of the sine of an angle. fp32's rounding stays well below it.
TIGHT = 1e-5


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Llama's weights are square, tall and wide. GPT-2's are stored transposed, and have biases."""
    made = {name: tiny_model(tmp_path_factory.mktemp(name), name, **ARCHITECTURES[name]) for name in ("llama", "gpt2")}
    weights = load_file(made["gpt2"] / "model.safetensors")
    for name, each in weights.items():
        if name.endswith("bias"):
            each.add_(torch.linspace(-0.2, 0.2, len(each)))
    save_file(weights, made["gpt2"] / "model.safetensors", {"format": "pt"})
    return made


def split_layers(backend):
    layers = {name: each for name, each in backend.model.named_modules() if isinstance(each, osft.SplitLinear)}
    assert layers
    return layers


def train(backend, steps, lr=1e-2, loss_scale=1.0):
    losses = []
    for _ in range(steps):
        backend.compute_gradients(sft_plan(sequences()[:1], backend.execution), 0, lambda tokens: None, loss_scale)
        losses.append(backend.apply_gradients(lr)[0])
    return losses


def overlap(u_high, v_high, columns, rows):
    """The largest share of `columns` or of `rows` that lies in the frozen subspace."""
    u_high, v_high, columns, rows = (each.detach().double() for each in (u_high, v_high, columns, rows))
    return max((u_high.T @ columns).norm() / columns.norm(), (rows @ v_high.T).norm() / rows.norm()).item()


def leaks(backend):
    return [overlap(each.u_high, each.v_high, each.u_low, each.v_low) for each in split_layers(backend).values()]


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


@pytest.mark.parametrize(
    ("rank", "ratio", "frozen"), [(32, 0.25, 24), (32, 0.3, 22), (32, 0, 31), (32, 1, 0), (10, 0.9, 1), (1, 0.25, 0)]
)
def test_the_frozen_rank(rank, ratio, frozen):
    assert frozen_rank(rank, ratio) == frozen


@pytest.mark.parametrize("shape", [(24, 8), (8, 24), (16, 16)])
def test_projection_is_exact_and_idempotent_even_under_autocast(shape):
    generator = torch.Generator().manual_seed(0)
    u, _, v = osft.decompose(torch.randn(shape, generator=generator))
    matrix = torch.randn(shape, generator=generator)
    # What least squares cannot explain by the basis.
    columns = matrix - u[:, :5] @ torch.linalg.lstsq(u[:, :5], matrix).solution
    rows = matrix - torch.linalg.lstsq(v[:5].T, matrix.T).solution.T @ v[:5]
    for project, basis, expected in (osft.clear_of_columns, u[:, :5], columns), (osft.clear_of_rows, v[:5], rows):
        with torch.autocast("cpu", torch.bfloat16):
            once = project(matrix, basis)
        torch.testing.assert_close(once, expected)
        torch.testing.assert_close(project(once, basis), once)


@pytest.mark.parametrize("ratio", [0, 0.25, 1])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_training_starts_at_the_base_and_stays_out_of_the_frozen_subspace(folders, architecture, ratio):
    base = AutoModelForCausalLM.from_pretrained(folders[architecture])
    backend = load(folders[architecture], {**OSFT, "unfreeze_rank_ratio": ratio}, train={"weight_decay": 0.1})
    torch.testing.assert_close(logits(backend.model), logits(base), atol=2e-5, rtol=0)
    for name, layer in split_layers(backend).items():
        weight = base.get_submodule(name).weight
        torch.testing.assert_close(layer.weight, weight)
        torch.testing.assert_close(torch.cat([layer.s_high, layer.s_low]), torch.linalg.svdvals(weight))
        assert len(layer.s_low) == max(ratio * min(weight.shape), 1)

    before = {name: each.clone() for name, each in backend.model.named_parameters()}
    losses = train(backend, 15)
    assert losses[-1] < losses[0] / 2
    assert max(leaks(backend)) < TIGHT
    for name, each in backend.model.named_parameters():
        assert torch.equal(each, before[name]) == name.endswith("_high"), name


def test_without_the_parameter_projection_adamw_leaks(model_folder, monkeypatch):
    monkeypatch.setattr(osft.TorchOsft, "after_step", lambda self: None)
    backend = load(model_folder, OSFT)
    train(backend, 15)
    assert min(leaks(backend)) > math.sin(math.radians(1))


def test_gradients_are_projected_before_their_norm_is_taken(model_folder):
    backend = load(model_folder, OSFT)
    backend.compute_gradients(sft_plan(sequences(), backend.execution), 0, lambda tokens: None)
    expected = {name: each.grad.clone() for name, each in backend.parameters.items()}
    for name, layer in split_layers(backend).items():
        assert overlap(layer.u_high, layer.v_high, layer.u_low.grad, layer.v_low.grad) > 0.1
        expected[f"{name}.u_low"] -= layer.u_high @ layer.u_high.T @ layer.u_low.grad
        expected[f"{name}.v_low"] -= layer.v_low.grad @ layer.v_high.T @ layer.v_high
    norm = torch.cat([each.flatten() for each in expected.values()]).norm().item()
    assert backend.apply_gradients(0.0)[1] == pytest.approx(norm, rel=1e-5)


def by_the_chain_rule(backend, folder):
    """The loss and the factors' gradients, from plain transformers' gradients for the dense weights."""
    loss, gradients = plain_answer(backend, folder, sequences())
    for name, layer in split_layers(backend).items():
        dense = gradients.pop(f"{name}.weight")
        u, s, v = (each.detach().float() for each in (layer.u_low, layer.s_low, layer.v_low))
        gradients[f"{name}.u_low"] = dense @ v.T * s
        gradients[f"{name}.s_low"] = (u.T @ dense @ v.T).diagonal()
        gradients[f"{name}.v_low"] = (u * s).T @ dense
    return loss, gradients


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_fast_and_plain_paths_match_transformers_and_never_build_a_weight(folders, monkeypatch, architecture):
    monkeypatch.delattr(osft.SplitLinear, "weight")
    backend = load(folders[architecture], OSFT)
    assert check(backend) == {}
    assert backend.execution.fast_paths == FAST_PATHS
    expected = by_the_chain_rule(backend, folders[architecture])
    for execution in (
        ExecutionOptions(1000, False, FAST_PATHS),
        ExecutionOptions(60, True, FAST_PATHS),
        ExecutionOptions(150, False, ()),
    ):
        backend.execution = execution
        assert_same(gradients_of(backend, sequences()), expected)


@pytest.mark.parametrize("architecture", ["phi3", "falcon", "mamba"])
def test_fused_projections_subclassed_layers_and_weights_read_directly(tmp_path, architecture):
    folder = tiny_model(tmp_path / "model", architecture)
    backend = load(folder, OSFT, fast_paths=False)
    assert_same(gradients_of(backend, sequences()), by_the_chain_rule(backend, folder))


@pytest.mark.slow_variants
@pytest.mark.parametrize(("precision", "master_weights"), [("bf16", True), ("fp16", True), ("bf16", False)])
def test_half_precision(model_folder, precision, master_weights):
    backend = load(model_folder, OSFT, device=("cpu", precision), master_weights=master_weights)
    assert check(backend) == {}
    assert {each.dtype for each in backend.model.parameters()} == {torch.float32 if master_weights else torch.bfloat16}
    losses = train(backend, 10, loss_scale=256.0 if precision == "fp16" else 1.0)
    assert losses == pytest.approx(train(load(model_folder, OSFT), 10), rel=0.03)
    # bf16 factors are orthogonal only to their own rounding.
    assert max(leaks(backend)) < (TIGHT if master_weights else 2**-8)


def test_targets_choose_the_layers_that_are_split_and_the_others_train_freely(model_folder):
    backend = load(model_folder, {**OSFT, "targets": ["v_proj"]})
    assert list(split_layers(backend)) == [f"model.layers.{block}.self_attn.v_proj" for block in (0, 1)]
    assert "model.layers.0.self_attn.q_proj.weight" in backend.parameters


def test_a_router_with_a_class_of_its_own_trains_whole(tmp_path):
    backend = load(tiny_model(tmp_path / "model", "phimoe", num_local_experts=4), OSFT)
    assert {name.rpartition(".")[2] for name in split_layers(backend)} == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert "model.layers.0.mlp.router.weight" in backend.parameters


def test_a_layer_that_does_more_than_multiply_is_refused_with_the_way_to_leave_it_out(model_folder):
    class Doubling(torch.nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    job, model = load(model_folder, OSFT)._job, AutoModelForCausalLM.from_pretrained(model_folder)
    model.model.layers[0].mlp.up_proj.__class__ = Doubling
    with pytest.raises(InputError, match=r"up_proj, which does more than multiply.*method\.targets=\[-up_proj\]"):
        osft.TorchOsft(model, job, [])


def test_shared_and_broken_weights_are_refused(model_folder):
    job, model = load(model_folder, OSFT)._job, AutoModelForCausalLM.from_pretrained(model_folder)
    first, second = (block.mlp.up_proj for block in model.model.layers)
    second.weight.data[0, 0] = math.nan
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj, which has weights that are not finite"):
        osft.TorchOsft(model, job, [])
    second.weight = first.weight
    with pytest.raises(InputError, match="shares its weight"):
        osft.TorchOsft(model, job, [])


@pytest.mark.slow_variants
@pytest.mark.shows("method.unfreeze_rank_ratio")
@pytest.mark.parametrize(("architecture", "ratio"), [("llama", 0), ("llama", 0.5), ("llama", 1), ("gpt2", 0.25)])
def test_the_export_is_a_plain_model_that_changed_in_its_smallest_directions(pipeline, folders, architecture, ratio):
    folder = folders[architecture]
    run = pipeline.run(f"model.name={folder}", "method=osft", f"method.unfreeze_rank_ratio={ratio}", "train.lr=1e-2")
    merged, report = AutoModelForCausalLM.from_pretrained(run.path / "merged", output_loading_info=True)
    assert not any(report.values())
    trained = load(folder, {**OSFT, "unfreeze_rank_ratio": ratio})
    trained.restore(run.path / "checkpoint")
    torch.testing.assert_close(logits(merged), logits(trained.model), atol=2e-5, rtol=0)

    base = AutoModelForCausalLM.from_pretrained(folder)
    for name in split_layers(trained):
        original = base.get_submodule(name).weight.double()
        change = merged.get_submodule(name).weight.double() - original
        u, s, v = torch.linalg.svd(original, full_matrices=False)
        frozen = min(int(len(s) * (1 - ratio)), len(s) - 1)
        assert change.norm() > 1e-4
        assert max((u[:, :frozen].T @ change).norm(), (change @ v[:frozen].T).norm()) < TIGHT
        # The very next direction did move.
        assert (u[:, frozen] @ change).norm() > 10 * TIGHT


def test_the_export_of_a_run_that_learnt_nothing_is_the_base(pipeline, model_folder):
    run = pipeline.run("method=osft", "train.max_steps=1", "train.lr=1e-30")
    exported, base = (load_file(each / "model.safetensors") for each in (run.path / "merged", model_folder))
    torch.testing.assert_close(exported, base, atol=1e-6, rtol=0)


def test_a_resumed_run_is_the_unbroken_one_even_if_the_new_svd_has_other_signs(pipeline, monkeypatch):
    settings = "method=osft", "train.max_steps=6", "train.lr=1e-2"
    unbroken = pipeline.run(*settings, "cache=other", "output=unbroken")
    at_step(monkeypatch, 4, crash)
    with pytest.raises(ZeroDivisionError):
        pipeline.run(*settings, "train.save_every=3")
    decompose = osft.decompose

    def with_other_signs(weight):
        u, s, v = decompose(weight)
        return -u, s, -v

    monkeypatch.setattr(osft, "decompose", with_other_signs)
    resumed = pipeline.run(*settings)
    assert resumed.record["stages"]["train"]["reason"] == "from step 3"
    assert resumed.losses == unbroken.losses
    for file in f"checkpoint/{WEIGHTS}", "merged/model.safetensors":
        assert (resumed.path / file).read_bytes() == (unbroken.path / file).read_bytes()
