import pytest

from ftpipe.methods.settings import MethodSettings
from ftpipe.methods.targets import saved_modules
from ftpipe.models.experts import Experts
from ftpipe.pipeline.errors import InputError

PARTS = {"q": "self_attn.q_proj", "s": "mlp.shared_expert.up_proj", "r": "mlp.shared_expert_gate"}
STACKS = {"U": "mlp.experts.gate_up_proj", "D": "mlp.experts.down_proj"}
NAMES = {f"model.layers.{n}.{name}": f"{code}{n}" for n in (0, 1, 10) for code, name in {**PARTS, **STACKS}.items()}
EXPERTS = Experts(
    stacks={name: [4, 8, 8] for name, code in NAMES.items() if code[0] in STACKS},
    routers=[name for name, code in NAMES.items() if code[0] == "r"],
    active=2,
)
LINEAR = [*(name for name in NAMES if name not in EXPERTS.stacks), "lm_head"]


def adapted(**settings):
    targets = MethodSettings(**settings).build_adapter().adapted(LINEAR, EXPERTS, [])
    return {NAMES[name] for name in (*targets.layers, *targets.stacks)}


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (None, "q0 q1 q10 s0 s1 s10 U0 U1 U10 D0 D1 D10"),
        (["-experts"], "q0 q1 q10 s0 s1 s10"),
        (["experts"], "U0 U1 U10 D0 D1 D10"),
        (["layers.1"], "q1 s1 U1 D1"),
        (["layers.1-9"], "q1 s1 U1 D1"),
        (["layers.1-10.*.q_proj", "layers.0.mlp.experts"], "q1 q10 U0 D0"),
        (["self_attn", "-layers.0-1"], "q10"),
        (["layers.0.*"], "q0 s0 U0 D0"),
        (["*_proj", "-mlp"], "q0 q1 q10"),
        (["gate_proj", "up_proj", "-layers.1-10"], "s0 U0"),
        (["up_proj", "-experts"], "s0 s1 s10"),
        (["experts", "-gate_up_proj"], "D0 D1 D10"),
        (["shared_expert_gate"], "r0 r1 r10"),
    ],
)
def test_patterns_select(targets, expected):
    assert adapted(targets=targets) == set(expected.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["expert"]}, "names expert, which is no linear layer.*Did you mean experts"),
        ({"targets": ["gate"]}, "name them in method.modules_to_save"),
        ({"targets": ["-q_prj"]}, "names q_prj"),
        ({"targets": ["layers.2-9"]}, "names layers.2-9"),
        ({"targets": ["layers.9-2"]}, "names layers.9-2"),
        ({"targets": ["q_proj", "-self_attn"]}, "leaves no layer to adapt"),
        ({"targets": ["up_proj"]}, "only one of gate_proj and up_proj"),
        ({"targets": ["experts"], "name": "dora"}, "no DoRA for stacked experts"),
        ({"targets": ["experts"], "dropout": 0.1}, "method.dropout has no effect"),
        ({"targets": ["-experts"], "expert_rank": 4}, "method.expert_rank has no effect"),
    ],
)
def test_what_would_not_take_effect_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        adapted(**settings)


def test_a_module_to_save_that_only_holds_layers_is_refused_with_their_names():
    with pytest.raises(InputError, match=r"Name what it holds, such as router\.proj\."):
        saved_modules(["model.layers.0.router.proj", "model.norm"], ["router"])
