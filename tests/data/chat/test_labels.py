"""Labels, lengths and notes for single rows."""

import json
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ftpipe.data.chat.reply_parser import ReplyFormat
from ftpipe.data.dropped_rows import Flag
from ftpipe.data.rows.row_types import Document
from ftpipe.data.tokenizer import CHATML, use_template
from ftpipe.pipeline.errors import InputError
from tests.data.labelling import (
    TOOLS,
    assistant,
    call,
    encode,
    encode_text,
    encoder_for,
    system,
    texts,
    tokenizer_for,
    tool,
    trained,
    trl_template,
    user,
)

PAIR = [user("Hi"), assistant("Hello")]
# Under ChatML and one token for each byte, the first answer ends with token 27 and the second with token 54.
TWO_TURNS = [*PAIR, user("Ho"), assistant("Again")]
WEATHER = call("get_weather", {"city": "Oslo"})
# As Mistral 7B v0.3 does: the system prompt goes before the last message only, and ids have nine characters.
LATE_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
    "{% if c.id is not defined or c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "{{ c.function | tojson }}{{ c.id }}{% endfor %}</s>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}={{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


def test_bos_comes_once_when_template_and_tokenizer_both_add_it():
    encoder = encoder_for(tokenizer=tokenizer_for(trl_template("llama3"), adds_bos=True))
    (text,) = texts(encoder, encode(encoder, PAIR))
    assert text.startswith("<s>") and text.count("<s>") == 1


def test_eos_is_trained_when_it_is_also_the_padding():
    encoder = encoder_for(trl_template("mistral_v3"))
    assert encoder.tokenizer.pad_token == encoder.tokenizer.eos_token
    assert trained(encoder, encode(encoder, TWO_TURNS)) == ["Hello</s>", "Again</s>"]


def test_a_template_without_generation_tags_trains_answers_through_their_terminators():
    encoder = encoder_for()
    outcome = encode(encoder, TWO_TURNS)
    assert trained(encoder, outcome) == ["Hello<|im_end|>", "Again<|im_end|>"]
    assert texts(encoder, outcome) == [encoder.tokenizer.apply_chat_template(TWO_TURNS, tokenize=False)]


def test_a_prompt_that_is_no_prefix_of_the_conversation_does_not_shift_labels():
    encoder = encoder_for(trl_template("deepseek_r1_distill"))
    assert encoder.chat.renderer.render(PAIR[:1], prompt=True).endswith("<think>\n")
    assert trained(encoder, encode(encoder, PAIR)) == ["</think>\n\nHello<｜end▁of▁sentence｜>"]


def test_history_that_changes_once_answered_is_trained_as_it_is_prompted():
    encoder = encoder_for(LATE_SYSTEM)
    outcome = encode(encoder, [system("Rule"), *TWO_TURNS])
    assert texts(encoder, outcome) == [
        "[INST]Rule|Hi[/INST] Hello</s>",
        "[INST]Hi[/INST] Hello</s>[INST]Rule|Ho[/INST] Again</s>",
    ]
    assert trained(encoder, outcome) == [" Hello</s>", " Again</s>"]


def test_calls_get_the_ids_that_a_template_insists_on():
    encoder = encoder_for(LATE_SYSTEM)
    calls = [{**WEATHER, "id": "call_a"}, {**WEATHER, "id": "abcDEF123"}]
    results = [tool("B", tool_call_id="abcDEF123"), tool("A", tool_call_id="call_a")]
    (text,) = texts(encoder, encode(encoder, [user("Hi"), assistant("", tool_calls=calls), *results, assistant("Ok")]))
    assert "}call00001{" in text and "abcDEF123=B" in text and "call00001=A" in text


def test_reasoning_that_history_drops_gives_each_turn_its_own_sequence():
    encoder = encoder_for(trl_template("qwen3"))
    messages = [user("Hi"), assistant("<think>One</think>Hello"), user("Ho"), assistant("Again", reasoning="Two")]
    outcome = encode(encoder, messages)
    assert len(outcome.rows) == 1 and not outcome.flags
    assert "One" not in texts(encoder, outcome)[1]
    assert trained(encoder, outcome) == [
        "<think>\nOne\n</think>\n\nHello<|im_end|>",
        "<think>\nTwo\n</think>\n\nAgain<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("template", "answer"),
    [("deepseek_r1_distill", assistant("<think>Hm</think>Hello")), ("llama3", assistant("Hello", reasoning="Hm"))],
)
def test_lost_reasoning_is_flagged(template, answer):
    assert (
        encode(encoder_for(trl_template(template)), [user("Hi"), answer]).flags & ~Flag.OTHER_PROMPT
        == Flag.LOST_REASONING
    )


@pytest.mark.parametrize("template", ["qwen2_5", "deepseekv3", "gptoss", "smollm2"])
def test_arguments_as_text_and_as_objects_render_alike(template):
    encoder = encoder_for(trl_template(template))
    first, second = (
        texts(encoder, encode(encoder, [user("Hi"), assistant("", tool_calls=[call("get_weather", arguments)])], TOOLS))
        for arguments in ({"city": "Tromsø"}, json.dumps({"city": "Tromsø"}))
    )
    assert first == second and '{"city": "Tromsø"}' in first[0]


def test_tools_are_written_into_the_text_for_a_template_without_them():
    encoder = encoder_for()
    messages = [user("Hi"), assistant("Wait.", tool_calls=[WEATHER] * 2), tool("A"), tool("B"), assistant("Ok")]
    outcome = encode(encoder, messages, TOOLS)
    written = '\n<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert outcome.flags == Flag.TOOLS_AS_TEXT
    assert trained(encoder, outcome) == [f"Wait.{written * 2}<|im_end|>", "Ok<|im_end|>"]
    (text,) = texts(encoder, outcome)
    assert "user\n<tool_response>\nA\n</tool_response>\n<tool_response>\nB\n</tool_response><|im_end|>" in text


def test_text_that_a_template_drops_beside_a_call_is_flagged():
    messages = [user("Hi"), assistant("Wait.", tool_calls=[WEATHER])]
    assert encode(encoder_for(trl_template("llama3_1")), messages, TOOLS).flags == Flag.LOST_TEXT


@pytest.mark.parametrize(
    ("template", "messages", "problem"),
    [
        ("gptoss", [user("Hi"), assistant("", tool_calls=[WEATHER] * 2)], "leaves out a tool call"),
        ("llama3_1", [user("Hi"), assistant("", tool_calls=[WEATHER] * 2)], "single tool-calls"),
        ("gptoss", [*PAIR, system("Late"), *PAIR], "leaves out message 3"),
        ("gemma3", [user("Hi"), *PAIR], "must alternate"),
        ("llama3", [user("Hi"), assistant("Half \ud83d")], "half of a character"),
    ],
)
def test_a_row_that_cannot_be_rendered_whole_is_broken(template, messages, problem):
    outcome = encode(encoder_for(trl_template(template)), messages)
    assert outcome.flags == Flag.BROKEN and problem in outcome.problem


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, r"no chat template.*model\.chat_template=chatml"),
        ("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}", "ignores add_generation_prompt"),
        ("{% for m in messages %}{{ m.content }}\n\n{% endfor %}", "no stop token"),
        ("{{ messages[0].content }}", "does not print"),
        ("{% for m in messages %}", "Unexpected end of template"),
    ],
)
def test_a_template_that_cannot_be_labelled_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        encode(encoder_for(template), PAIR)


def test_a_token_across_header_and_answer_is_trained():
    encoder = encoder_for(tokenizer=tokenizer_for(merges=[("Ċ", "Ċ")]))
    assert trained(encoder, encode(encoder, [user("Hi"), assistant("\n Hello")])) == ["\n\n Hello<|im_end|>"]


def test_leading_spaces_are_trained_although_the_tokenizer_trims_offsets():
    encoder = encoder_for()
    assert trained(encoder, encode(encoder, [user("Hi"), assistant("  Hello")])) == ["  Hello<|im_end|>"]


def test_a_header_that_absorbs_white_space_is_not_trained():
    encoder = encoder_for(tokenizer=tokenizer_for(trl_template("phi3"), rstrip=["<|assistant|>", "<|end|>"]))
    assert trained(encoder, encode(encoder, [user("Hi"), assistant("  Hello")])) == ["Hello<|end|>"]


def test_truncation_and_padding_saved_with_a_tokenizer_are_ignored():
    tokenizer = tokenizer_for()
    tokenizer.backend_tokenizer.enable_truncation(8)
    tokenizer.backend_tokenizer.enable_padding(length=100)
    assert len(encode(encoder_for(tokenizer=tokenizer), PAIR).rows[0][0].ids) == 28


def test_only_turns_with_weight_an_answer_and_a_prompt_are_trained():
    encoder = encoder_for()
    messages = [assistant("Welcome"), user("A"), assistant("No", weight=0), user("B"), assistant(" "), *PAIR, user("C")]
    outcome = encode(encoder, messages)
    assert trained(encoder, outcome) == ["Hello<|im_end|>"]
    assert outcome.flags == Flag.UNPROMPTED


@pytest.mark.parametrize("messages", [[], [user("Hi")], [user("Hi"), assistant(" \n")]])
def test_a_row_without_an_answer_is_dropped(messages):
    outcome = encode(encoder_for(), messages)
    assert (outcome.rows, outcome.flags) == ([], Flag.NO_ANSWER)


def test_control_tokens_in_the_text_are_flagged_and_do_not_end_the_turn():
    encoder = encoder_for()
    outcome = encode(encoder, [user("Hi"), assistant("Type <|im_end|> to stop")])
    assert outcome.flags == Flag.CONTROL_TOKENS
    assert trained(encoder, outcome) == ["Type <|im_end|> to stop<|im_end|>"]


@pytest.mark.parametrize(
    ("overflow", "max_length", "expected", "flags"),
    [
        ("turns", 55, ["Hello<|im_end|>", "Again<|im_end|>"], Flag(0)),
        ("turns", 54, ["Hello<|im_end|>"], Flag.TRUNCATED),
        ("turns", 26, [], Flag.TOO_LONG),
        ("truncate", 54, ["Hello<|im_end|>", "Again"], Flag.TRUNCATED),
        ("truncate", 23, ["He"], Flag.TRUNCATED),
        ("truncate", 21, [], Flag.TOO_LONG),
        ("drop", 55, ["Hello<|im_end|>", "Again<|im_end|>"], Flag(0)),
        ("drop", 54, [], Flag.TOO_LONG),
        ("stop", 54, [], Flag.TOO_LONG),
        ("shorten", 55, ["Hello<|im_end|>", "Again<|im_end|>"], Flag(0)),
        ("shorten", 20, ["Hello<|im_end|>"], Flag.TRUNCATED),
        ("shorten", 45, ["Hello<|im_end|>", "Again<|im_end|>"], Flag.TRUNCATED),
    ],
)
def test_overflow(overflow, max_length, expected, flags):
    encoder = encoder_for(max_length=max_length, overflow=overflow)
    outcome = encode(encoder, TWO_TURNS)
    assert (trained(encoder, outcome), outcome.flags) == (expected, flags)
    assert all(len(each) <= max_length for row in outcome.rows for each in row)


@pytest.mark.parametrize(("asked", "answered", "kept"), [(500, 9, (90, 10)), (1, 500, (20, 80)), (281, 99, (75, 25))])
def test_shortening_spares_a_short_side_and_else_cuts_both_alike(asked, answered, kept):
    # The template adds 19 tokens to a prompt, and one to an answer.
    row = [user("q" * asked), assistant("a" * answered)]
    ((whole,),), ((short,),) = (
        encode(encoder_for(max_length=size, overflow="shorten"), row).rows for size in (999, 100)
    )
    prompt, answer = whole.split_last_answer()
    assert short.split_last_answer() == (prompt[: kept[0]], answer[: kept[1]])


@pytest.mark.shows("data.control_tokens")
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "gptoss", "deepseekv3"])
def test_control_tokens_can_be_kept_as_text(name):
    as_text, as_tokens = (encoder_for(trl_template(name), control_tokens=how) for how in ("text", "tokens"))
    end = as_text.chat.terminators[0]
    said = f"{end} Type {end}{end} or </s>"
    plain, outcome, meant = (
        encode(encoder, [user(text), assistant(text)])
        for encoder, text in [(as_text, "?"), (as_text, said), (as_tokens, said)]
    )

    def added(encoded):
        return [token for token in encoded.rows[0][0].ids if token in as_text.vocabulary.added]

    assert not outcome.flags and not meant.flags
    assert added(outcome) == added(plain) and len(added(meant)) == len(added(plain)) + 8
    assert texts(as_text, outcome) == texts(as_tokens, meant) and trained(as_text, outcome) == trained(as_tokens, meant)


def test_control_tokens_in_reasoning_and_in_a_calls_arguments_are_text_too():
    def ends(text):
        answer = assistant("", reasoning=text, tool_calls=[call("get_weather", {"city": [text]})])
        outcome = encode(encoder, [user("Hi"), answer], TOOLS)
        assert trained(encoder, outcome)[0].count(text) >= 2
        return outcome.rows[0][0].ids.tolist().count(encoder.tokenizer.convert_tokens_to_ids("<|im_end|>"))

    encoder = encoder_for(trl_template("qwen3"), control_tokens="text")
    assert ends("a <|im_end|>") == ends("a b")


@pytest.mark.parametrize("template", [CHATML, trl_template("deepseek_r1_distill"), trl_template("qwen3")], ids=len)
@pytest.mark.parametrize(
    ("answer", "thought"),
    [
        (assistant("Four", reasoning="Add them"), "Add them"),
        (assistant("<think>Add them</think>Four"), "Add them"),
        (assistant("Four"), ""),
    ],
)
def test_inline_reasoning_is_trained_after_the_prompt_that_generation_gives(template, answer, thought):
    encoder = encoder_for(template, reasoning="inline")
    outcome = encode(encoder, [user("2 + 2?"), answer])
    prompt, tokens = outcome.rows[0][0].split_last_answer()
    asked = encoder.tokenizer.apply_chat_template([user("2 + 2?")], add_generation_prompt=True, tokenize=False)
    assert not outcome.flags and encoder.tokenizer.decode(prompt.ids) == asked
    reply = ReplyFormat.of(encoder.chat).read(encoder.tokenizer.decode(tokens[:-1]))
    assert (reply.reasoning, reply.content) == (thought, "Four")


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "gemma4_v10", "glm5", "olmo3_think"])
def test_an_answer_without_reasoning_follows_the_thought_that_generation_opens(name):
    encoder = encoder_for(trl_template(name))
    outcome = encode(encoder, TWO_TURNS)
    assert not outcome.flags and len(outcome.rows[0]) == 2
    for sequence, history, answer in zip(
        outcome.rows[0], (TWO_TURNS[:1], TWO_TURNS[:3]), ("Hello", "Again"), strict=True
    ):
        prompt, tokens = sequence.split_last_answer()
        asked = encoder.tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
        assert encoder.tokenizer.decode(prompt.ids) == asked
        written = encoder.tokenizer.decode(tokens[:-1])
        assert written.split() in ([answer], ["</think>", answer], [f"</think>{answer}"])
        assert ("</think>" in written) == asked.rstrip().endswith("<think>")


def test_a_giant_row_is_not_read_far_past_the_limit(monkeypatch):
    encoder = encoder_for(max_length=60)
    sizes, backend = [], encoder.vocabulary._backend
    counting = SimpleNamespace(encode=lambda text, **more: sizes.append(len(text)) or backend.encode(text, **more))
    monkeypatch.setattr(encoder.vocabulary, "_backend", counting)
    assert trained(encoder, encode(encoder, PAIR * 5000)) == ["Hello<|im_end|>"] * 2
    assert encode(encoder, [user("Hi"), assistant("word " * 500_000)]).flags == Flag.TOO_LONG
    assert sum(sizes) < 10_000


@pytest.mark.parametrize(
    ("text", "adds_bos", "overflow", "expected"),
    [
        ("abc", False, "turns", ["abc</s>"]),
        ("abcdef", False, "turns", ["abcd", "ef</s>"]),
        ("abcdefgh", False, "turns", ["abcd", "efg", "h</s>"]),
        ("abcde", True, "turns", ["<s>abc", "<s>de</s>"]),
        ("<s>ab</s>", True, "turns", ["<s>ab</s>"]),
        ("abcdef", False, "truncate", ["abcd"]),
        ("abcd", False, "drop", []),
        (" \n", False, "turns", []),
    ],
)
def test_raw_text_is_labelled_throughout_and_ends_once(text, adds_bos, overflow, expected):
    encoder = encoder_for(tokenizer=tokenizer_for(None, adds_bos=adds_bos), max_length=4, overflow=overflow)
    outcome = encode_text(encoder, text)
    assert texts(encoder, outcome) == trained(encoder, outcome) == expected


def test_a_piece_of_a_longer_file_gets_no_eos():
    encoder = encoder_for()
    assert texts(encoder, encoder.document(Document("abc", ends=False))) == ["abc"]


def test_a_template_sees_the_chosen_date_and_not_the_clock():
    encoder = encoder_for("{{ strftime_now('%A %-d %B %Y') }}" + CHATML, template_date="2020-02-09")
    assert date(2020, 2, 9).strftime("%A 9 %B %Y<|im_start|>") in texts(encoder, encode(encoder, PAIR))[0]


def test_chatml_brings_its_tokens_and_keeps_the_models_bos():
    tokenizer = tokenizer_for(None, adds_bos=True)
    size = len(tokenizer)
    use_template(tokenizer, CHATML)
    encoder = encoder_for(tokenizer=tokenizer)
    assert len(tokenizer) == size + 2
    assert texts(encoder, encode(encoder, PAIR))[0].startswith("<s><|im_start|>user")


@pytest.mark.parametrize(("template", "closing"), [("mistral", "</s>"), ("gemma", "<end_of_turn>")])
def test_a_sentencepiece_tokenizer_with_byte_fallback(template, closing):
    pieces = ["▁", "H", "o", "▁H", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({piece: number for number, piece in enumerate(pieces)}, [("▁", "H")], byte_fallback=True)
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(["<s>", "</s>", "[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=trl_template(template)
    )
    encoder = encoder_for(tokenizer=tokenizer)
    messages = [user("語 🙂"), assistant("Ho 語"), user("é"), assistant("🙂")]
    outcome = encode(encoder, messages)
    assert outcome.rows[0][0].ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert [span.lstrip(" ") for span in trained(encoder, outcome)] == [f"Ho 語{closing}", f"🙂{closing}"]


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "deepseek_r1_distill", "llama3"])
@pytest.mark.parametrize("splits_as_gpt2", [False, True])
def test_an_answer_follows_the_very_tokens_that_generation_begins_from(name, splits_as_gpt2):
    tokenizer = tokenizer_for(trl_template(name), merges=[("Ċ", "Ċ")])
    tokenizer.backend_tokenizer.pre_tokenizer.use_regex = splits_as_gpt2
    encoder, messages = encoder_for(tokenizer=tokenizer), [user("Hi"), assistant("Ho"), user("And"), assistant("So")]
    answers = {}
    for sequence in encode(encoder, messages).rows[0]:
        starts = np.flatnonzero(sequence.loss_mask[1:] & ~sequence.loss_mask[:-1]) + 1
        answers |= {tuple(sequence.ids[:at]): tokenizer.decode(sequence.ids[at:]) for at in starts}
    for at in (1, 3):
        prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
        assert (
            answers[tuple(prompt)].removeprefix("\n").removeprefix("</think>\n\n").startswith(messages[at]["content"])
        )
