import pickle

from ftpipe.data.sequences import ImageSpan, Prompt, common_prefix
from ftpipe.pipeline.digests import digest_of
from ftpipe.training.generation_options import shares_of

IDS = (1, 2, 9, 9, 9, 3, 4, 9, 9, 5)


def pictured(first, second="z", source=None):
    return Prompt(IDS, (ImageSpan(2, 5, first, source), ImageSpan(7, 9, second)))


def test_prompts_that_differ_only_in_an_image_stay_apart():
    prompts = [pictured("a"), pictured("b"), pictured("a", "y"), Prompt(IDS)]
    assert len(set(prompts)) == len({digest_of(each.identity) for each in prompts}) == 4
    assert sorted(shares_of([*prompts, pictured("a", source=b"its bytes")], 4)) == [[0, 4], [1], [2], [3]]
    # Workers get them as pickles.
    sent = pickle.loads(pickle.dumps(pictured("a", source=b"its bytes")))
    assert sent == pictured("a") and sent.spans[0].source == b"its bytes"


def test_a_common_prefix_ends_before_an_image_that_differs_or_would_be_cut():
    assert common_prefix([pictured("a"), pictured("b")]) == Prompt(IDS[:2])
    assert common_prefix([pictured("a"), Prompt(IDS)]) == Prompt(IDS[:2])
    assert common_prefix([pictured("a"), pictured("a", "y")]) == Prompt(IDS[:7], (ImageSpan(2, 5, "a"),))
    assert common_prefix([pictured("a"), pictured("a")]) == pictured("a")[:-1]
    assert common_prefix([pictured("a")[:5], pictured("a")]) == Prompt(IDS[:2])


def test_a_slice_moves_the_spans_that_lie_within_it():
    assert pictured("a")[5:] == Prompt(IDS[5:], (ImageSpan(2, 4, "z"),))
