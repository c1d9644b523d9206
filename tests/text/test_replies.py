"""What a published template writes for a message is parsed back into that message."""

import json
import random

import pytest

from specialized_decode.text.replies import ReplyFormat, ReplyParser, ToolCall
from specialized_decode.text.templates import ChatTemplate

from ..chat_models import byte_tokenizer

ASKED = [{"role": "user", "content": "Go on."}]
PROPERTIES = {"code": {"type": "string"}, "line": {"enum": [2, 3]}, "tags": {"$ref": "#/$defs/Tags"}}
DEFINED = {"Tags": {"anyOf": [{"type": "array"}, {"$ref": "#/$defs/Tags"}]}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "edit", "parameters": {"properties": PROPERTIES, "$defs": DEFINED}},
    }
]


def parsed(tokenizer, text, cuts=(), *, is_whole=True, **options):
    chat = ChatTemplate(tokenizer)
    parser = ReplyParser(ReplyFormat.of(chat, TOOLS), tokenizer, chat.encode(ASKED, TOOLS, options), TOOLS)
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    message = {"reasoning_content": "", "content": "", "tool_calls": []}
    for part in [*(part for chunk in chunks for part in parser.add(chunk)), *parser.end(is_whole=is_whole)]:
        if isinstance(part, ToolCall):
            message["tool_calls"].append({"name": part.name, "arguments": json.loads(part.arguments)})
        else:
            message[part.field] += part.text
    return message


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3", "qwen2_5"])
def test_a_message_comes_back_however_its_text_is_cut(name):
    tokenizer, draw = byte_tokenizer(name), random.Random(0)
    opening = tokenizer.apply_chat_template(ASKED, TOOLS, add_generation_prompt=True, tokenize=False)
    for _ in range(60):
        arguments = {
            "code": draw.choice(["    if a < b:\n\t'é'\n", "12", "", "</parameter> a"]),
            "line": 3,
            "tags": [1, "x"],
        }
        message = {
            "reasoning_content": draw.choice(["", "Hm.\n\n1 < 2, <tool_call>."]) * (name != "qwen2_5"),
            "content": draw.choice(["", "Sure.", "Two  spaces", "A <think> tag,\n\n and a <tool"]),
            "tool_calls": [{"name": "edit", "arguments": arguments}] * draw.randint(0, 2),
        }
        whole = tokenizer.apply_chat_template(
            [*ASKED, {"role": "assistant", **message}], TOOLS, tokenize=False
        )
        assert whole.startswith(opening)
        text = whole.removeprefix(opening).removesuffix("<|im_end|>\n")
        cuts = sorted(draw.sample(range(len(text)), draw.randint(0, len(text))))
        assert parsed(tokenizer, text, cuts) == message


@pytest.mark.parametrize(
    ("text", "is_whole"),
    [
        ('Hi\n<tool_call>\n{"name": edit}\n</tool_call> and more', True),
        ("<tool_call>\n<function=edit>\n<parameter=code>\nrm -r /tm", True),
        ("<tool_call>\n<function=edit>\n<parameter=line>\n3\n</function>\n</tool_call>", True),
        (
            "<tool_call>\n<function=edit>\n<parameter=a>\n3\n<parameter=b>\n</parameter></function></tool_call>",
            True,
        ),
        ("    indented, and no call", True),
        ('<tool_call>\n{"name": 3}\n</tool_call>', True),
        ("<tool_call>\n<function=edit>\n<parameter=line>\n3\n</parameter>\n<parameter=code>\nrm", False),
    ],
)
def test_a_malformed_or_unfinished_call_is_content(text, is_whole):
    found = parsed(byte_tokenizer(), text, range(len(text)), is_whole=is_whole, enable_thinking=False)
    assert found == {"reasoning_content": "", "content": text, "tool_calls": []}


def test_a_checkpoints_own_response_template_is_taken():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}[reply]"
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "[reply]", "fields": fields}
    assert parsed(tokenizer, "((a))b", [1, 4]) == {"reasoning_content": "a", "content": "b", "tool_calls": []}
