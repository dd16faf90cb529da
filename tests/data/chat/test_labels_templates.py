"""Every text template that TRL ships is labelled right or refused."""

import re
from datetime import date
from functools import lru_cache
from os.path import commonprefix

import pytest

from ftpipe.data.dropped_rows import Flag
from tests.data.labelling import (
    TOOLS,
    TRL_TEMPLATES,
    assistant,
    call,
    encode,
    encoder_for,
    in_dialect,
    system,
    texts,
    tool,
    trained,
    trl_template,
    user,
)

NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
# These end a turn with the next role's marker, which follows the text that the template renders.
GLM = [name for name in NAMES if name.startswith("glm")]
# What a prompt may write of the reasoning beyond the header, and a finished answer leaves out.
PREFILL = re.compile(r"(\s|</?think>|<\|channel>thought|<channel\|>)*")
OPENS_A_THOUGHT = ["deepseek_r1_distill", "deepseekv3", "glm4_7", "glm5", "lfm2_2_5_v3"]
OPENS_A_THOUGHT += [name for name in NAMES if re.fullmatch("gemma4_v([6-9]|10)|olmo3_think.*", name)]
NO_SYSTEM = ["gemma", "mistral_v3"]

SINGLE = [user("First question?"), assistant("First answer.")]
MULTI = [*SINGLE, user("Second question?"), assistant("Second answer.")]
REASONED = [
    {**message, "reasoning_content": f"Thought {number}."} if number % 2 else message
    for number, message in enumerate(MULTI)
]
REASONED_ONCE = REASONED[:2]
CALLING = [
    user("First question?"),
    assistant("", tool_calls=[call("get_weather", {"city": "Oslo"})]),
    tool("Sleet"),
    *MULTI[1:],
]


@lru_cache(1)
def encoder_of(name):
    return encoder_for(trl_template(name))


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


def check_turns(encoder, outcome, answers):
    spans = trained(encoder, outcome)
    assert len(spans) == len(answers)
    for span, answer in zip(spans, answers, strict=True):
        assert answer in span
        assert span.endswith(tuple(encoder.chat.terminators))
        assert not any(word in span for word in ("question", "Be brief", "Sleet", "Looks up"))


def test_ids_are_those_of_apply_chat_template(name):
    # On today's date, which is the only one that the tokenizer itself can render.
    encoder = encoder_for(trl_template(name), template_date=date.today().isoformat())
    for messages in (SINGLE, MULTI, REASONED_ONCE):
        (row,) = encode(encoder, messages).rows
        expected = encoder.tokenizer.apply_chat_template(in_dialect(encoder, messages))
        closer = encoder.tokenizer.encode("<|user|>") if name in GLM else []
        ids, rendered = row[-1].ids.tolist(), expected["input_ids"] + closer
        prompt = encoder.tokenizer.apply_chat_template(in_dialect(encoder, messages[:-1]), add_generation_prompt=True)
        if name in OPENS_A_THOUGHT and messages is not REASONED_ONCE:
            # The thought that generation opens is added, and nothing else.
            header = len(commonprefix([ids, rendered]))  # noqa: RUF071
            added = len(ids) - len(rendered)
            assert ids[: len(prompt["input_ids"])] == prompt["input_ids"] and added > 0
            assert PREFILL.fullmatch(encoder.tokenizer.decode(ids[header : header + added]))
            del ids[header : header + added]
        assert ids == rendered


@pytest.mark.parametrize("messages", [MULTI, REASONED], ids=["plain", "reasoned"])
def test_each_turn_is_trained_after_the_prompt_that_generation_would_use(name, messages):
    encoder = encoder_of(name)
    outcome = encode(encoder, messages)
    check_turns(encoder, outcome, ["First answer.", "Second answer."])
    for turn, span in zip((1, 3), trained(encoder, outcome), strict=True):
        prompt = encoder.chat.renderer.render(in_dialect(encoder, messages[:turn]), prompt=True)
        contexts = [text[: text.index(span)] for text in texts(encoder, outcome) if span in text]
        assert any(prompt.startswith(text) and PREFILL.fullmatch(prompt[len(text) :]) for text in contexts)
        assert prompt.rstrip() in map(str.rstrip, contexts) or (
            messages is REASONED and Flag.OTHER_PROMPT in outcome.flags
        )


def test_system_prompts_are_context_or_refused(name):
    encoder = encoder_of(name)
    outcome = encode(encoder, [system("Be brief."), *MULTI])
    if name in NO_SYSTEM:
        assert "no place for one" in outcome.problem
    else:
        check_turns(encoder, outcome, ["First answer.", "Second answer."])
        assert all("Be brief." in text for text in texts(encoder, outcome))


def test_reasoning_is_trained_or_reported(name):
    encoder = encoder_of(name)
    outcome = encode(encoder, REASONED)
    check_turns(encoder, outcome, ["First answer.", "Second answer."])
    first, second = trained(encoder, outcome)
    assert ("Thought 1." in first and "Thought 3." in second) != (Flag.LOST_REASONING in outcome.flags)


def test_tool_calls_are_trained_and_their_results_are_not(name):
    encoder = encoder_of(name)
    outcome = encode(encoder, CALLING, TOOLS)
    check_turns(encoder, outcome, ["get_weather", "First answer.", "Second answer."])
    assert "Oslo" in trained(encoder, outcome)[0]
    assert '\\"' not in trained(encoder, outcome)[0]
    assert "Looks up the sky." in texts(encoder, outcome)[0]
    assert "Sleet" in texts(encoder, outcome)[-1]


@pytest.mark.parametrize("answer", ["First question?", "assistant", "user", "<table>", "  \n Indented."])
def test_the_answers_text_does_not_move_the_labels(name, answer):
    encoder = encoder_of(name)
    (usual,) = trained(encoder, encode(encoder, SINGLE))
    (span,) = trained(encoder, encode(encoder, [SINGLE[0], assistant(answer)]))
    assert "".join(span.split()) == "".join(usual.replace("First answer.", answer).split())


@pytest.mark.slow_variants
@pytest.mark.parametrize("marked", [name for name in NAMES if (TRL_TEMPLATES / f"{name}_training.jinja").exists()])
def test_labels_agree_with_trls_generation_markers(marked):
    encoder = encoder_of(marked)
    theirs = encoder.tokenizer.apply_chat_template(
        in_dialect(encoder, SINGLE),
        chat_template=trl_template(f"{marked}_training"),
        return_assistant_tokens_mask=True,
    )
    ids = [number for number, mask in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True) if mask]
    (ours,) = trained(encoder, encode(encoder, SINGLE))
    expected = encoder.tokenizer.decode(ids).strip()
    if marked.startswith("olmo3_instruct"):
        # TRL's copy replaces the EOS with which the model's own template ends an answer.
        expected = expected.replace("<|im_end|>", "</s>")
    if encoder.chat.terminators == ["<|end|>"]:
        # Phi's EOS comes after the token that ends the turn.
        expected = expected.removesuffix("</s>").strip()
    if marked in OPENS_A_THOUGHT and "</think>" not in expected:
        # TRL leaves the thought that generation opens unclosed.
        ours = ours.removeprefix("</think>")
    # TRL also trains what the prompt has already written of an empty thought.
    assert expected.endswith(ours.strip()) and PREFILL.fullmatch(expected.removesuffix(ours.strip()))


@pytest.mark.parametrize(
    ("family", "plain", "calling"),
    [
        ("llama3", "{}<|eot_id|>", None),
        ("llama3_1", "{}<|eot_id|>", '{"name": "get_weather", "parameters": {"city": "Oslo"}}<|eot_id|>'),
        ("llama3_1_v2", "{}<|eot_id|>", None),
        ("llama3_2", "{}<|eot_id|>", '{"name": "get_weather", "parameters": {"city": "Oslo"}}<|eot_id|>'),
        (
            "qwen2_5",
            "{}<|im_end|>",
            '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>',
        ),
        ("qwen3", "<think>\n\n</think>\n\n{}<|im_end|>", None),
        ("gemma", "{}<end_of_turn>", None),
        ("gemma3", "{}<end_of_turn>", None),
        ("gemma4", "{}<turn|>", '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'),
        ("mistral", " {}</s>", None),
        ("mistral_v3", "{}</s>", None),
        ("mistral_medium_3_5", "{}</s>", '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}</s>'),
        (
            "glm4moe",
            "\n<think></think>\n{}<|user|>",
            "\n<think></think>\n<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
            "</tool_call><|observation|>",
        ),
        ("phi3", "{}<|end|>", None),
        ("phi3_5", "{}<|end|>", None),
        ("phi4", "{}<|im_end|>", None),
        ("deepseek_r1_distill", "</think>\n\n{}<｜end▁of▁sentence｜>", None),
        (
            "deepseekv3",
            "</think>\n\n{}<｜end▁of▁sentence｜>",
            "</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
            '```json\n{"city": "Oslo"}\n```'
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        ),
        (
            "gptoss",
            "<|channel|>final<|message|>{}<|return|>",
            ' to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
        ),
        ("cohere2", "{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", None),
        ("inkling", "<|content_text|>{}<|end_message|><|content_model_end_sampling|>", None),
    ],
)
def test_well_known_families_letter_by_letter(family, plain, calling):
    encoder = encoder_of(family)
    assert trained(encoder, encode(encoder, MULTI)) == [plain.format("First answer."), plain.format("Second answer.")]
    if calling:
        assert trained(encoder, encode(encoder, CALLING, TOOLS))[0] == calling
