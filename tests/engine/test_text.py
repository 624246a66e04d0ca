"""Text that streams."""

import cProfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from moe_infinity.engine.text import TextStream


@pytest.fixture(scope="module", params=["bytes", "google-t5/t5-small"])
def tokenizer(request, checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint if request.param == "bytes" else request.param)


@given(
    words=st.lists(
        st.sampled_from(["a", "ab", " b", " the", "é", "世界", "🙂", ".", " ,"]), max_size=12
    ),
    stops=st.lists(st.sampled_from(["ab", "b a", "aab", "界🙂", "he."]), max_size=2),
)
def test_text_only_grows_and_never_shows_a_stop_or_half_a_character(tokenizer, words, stops):
    def decode(tokens):
        return tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    prompt, answer = (
        tokenizer.encode(t, add_special_tokens=False) for t in ("Say 世界世界", "".join(words))
    )
    stream, shown, used = TextStream(decode, prompt, stops), [], 0
    for used, token in enumerate(answer, 1):  # noqa: B007
        if stream.push(token):
            break
        shown.append(stream.text)
    stream.finish()
    whole = decode(prompt + answer[:used])[len(decode(prompt)) :]
    assert stream.text == whole[: min([whole.find(s) for s in stops if s in whole], default=None)]
    assert used == len(answer) or any(stop in whole for stop in stops)
    assert all(stream.text.startswith(text) for text in shown)
    assert "\ufffd" not in stream.text


def test_many_long_stops_cost_a_few_calls_for_each_token():
    def calls_for(stops):
        stream, profile = TextStream(lambda x: bytes(x).decode(), [], stops), cProfile.Profile()
        with profile:
            for token in b"The quick brown fox. " * 5:
                stream.push(token)
        assert stream.text == "The quick brown fox. " * 5
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_for([f"#{at:1023}" for at in range(64)]) < 2 * calls_for(["#"])
