import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpuscle.models.chat.reply_text import find_final_object

FINAL = '{"verdict": "relevant"}'
MENTION = '{"verdict": "skip"}'
MARKERS = [
    ("<think>", "</think>"),
    ("", "</think>"),
    ("<thought>", "</thought>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
    ("<|channel>thought\n", "<channel|>"),
]
FRAGMENTS = st.lists(st.sampled_from([MENTION, "{", "}", '"', '{"verdict": "', "\n", " maybe ", "```", "["])).map(
    "".join
)


@pytest.mark.parametrize(
    "text",
    [
        FINAL,
        f"```json\n{FINAL}\n```",
        f"I considered {MENTION}, but no.\n{FINAL}",
        f"{MENTION}\nWait, that is wrong.\n```json\n{FINAL}\n```\nThat is my verdict.",
        f"It is not {MENTION}. My answer is {FINAL}.",
        f"{FINAL}\nI did not choose {MENTION} because rent is mentioned.",
        f"Sure: {FINAL} Anything else?",
        f"<think>{MENTION}</think><think>{MENTION}</think><answer>{FINAL}</answer>",
        f'The form is {{"verdict": ...}} so\n{FINAL}',
    ],
)
def test_the_final_object_is_found(text):
    assert find_final_object(text) == {"verdict": "relevant"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        f"<think>I would say {MENTION}",
        f"<think>{MENTION}</think>",
        f"<think>{MENTION}</think>I cannot help with that.",
        f'{MENTION} is wrong. {{"verdict": "relevant", "quote": "Rent',
        f"I could say {MENTION} but let me look at",
        f"{MENTION}\nOn second thought it is {FINAL}.",
        f'{{"verdicts": [{MENTION}',
        '{"a":' * 100_000,
    ],
    ids=lambda text: text[:40],
)
def test_a_mention_or_an_ambiguous_reply_is_rejected(text):
    assert find_final_object(text) is None


@given(st.sampled_from(MARKERS), FRAGMENTS, st.lists(st.sampled_from([*sum(MARKERS, ()), MENTION, "é"])).map("".join))
def test_any_reasoning_is_skipped_and_markers_in_a_quote_are_kept(markers, reasoning, quote):
    reply = {"verdict": "relevant", "quote": quote}
    text = markers[0] + reasoning + markers[1] + json.dumps(reply, ensure_ascii=False)
    assert find_final_object(text) == reply
