from tokenizers import Tokenizer, decoders, models

from ftpipe.reports.live_metrics import pieces_of
from tests.support import tiny_tokenizer


def test_no_cut_breaks_a_character_that_spans_tokens():
    tokenizer, text = tiny_tokenizer(), "é 日本語🙂🙂 river ünd"
    ids = tokenizer.encode(text)
    assert len(ids) > len(text)
    for cut in range(len(ids) + 1):
        pieces = pieces_of(ids, [place >= cut for place in range(len(ids))], tokenizer.decode)
        assert "".join(piece["text"] for piece in pieces) == text
        untrained = "".join(piece["text"] for piece in pieces if not piece["trained"])
        assert len(untrained) == len(tokenizer.decode(ids[:cut]))


def test_sentencepiece_keeps_its_spaces_and_its_bytes():
    names = ["▁one", "▁two", *(f"<0x{byte:02X}>" for byte in "日本".encode())]
    vocabulary = {name: number for number, name in enumerate(dict.fromkeys(names))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    ids = [vocabulary[name] for name in [*names, *names[2:] * 3, *names[:2]]]
    for cut in range(len(ids) + 1):
        pieces = pieces_of(ids, [place >= cut for place in range(len(ids))], tokenizer.decode)
        assert "".join(piece["text"] for piece in pieces) == "one two" + "日本" * 4 + " one two"


def test_a_long_prompt_loses_its_middle_and_not_the_answer():
    tokenizer = tiny_tokenizer()
    prompt, answer = tokenizer.encode("語" * 3000), tokenizer.encode("yes")
    head, gap, tail, last = pieces_of(prompt + answer, [False] * len(prompt) + [True] * len(answer), tokenizer.decode)
    assert set(head["text"] + tail["text"]) == {"語"}
    assert 3 * len(head["text"] + tail["text"]) + gap["omitted"] == len(prompt)
    assert last == {"text": "yes", "trained": True}
