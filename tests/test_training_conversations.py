"""What `train chat` learns from each form of a conversation."""

import csv
import json

import lessons
import pytest
import tiny
from test_chat import PHI, sentencepiece_files

import mirada

TURNS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
WITH_TOOLS = "{{ tools | tojson if tools }}{{ mood }}" + TURNS.replace(
    "{{ m.content }}",
    "{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}"
    "{% endfor %}",
)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


A, B, C, D = said("user", "a"), said("assistant", "b"), said("user", "c"), said("assistant", "d")
CALL = said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": '{"x": 1}'}}])


@pytest.fixture
def learnt(saved, tmp_path):
    """The text of each sample, with what is learnt in «» and each special token as ¶."""

    def read(row, template=TURNS, name="data.jsonl", files=None):
        start = tiny.edited(saved("llama")[0], tmp_path / "start", "tokenizer_config.json", chat_template=template)
        if files:
            tiny.hf.LlamaForCausalLM(tiny.hf.LlamaConfig(**tiny.LLAMA | {"vocab_size": 720})).save_pretrained(start)
            for file in ("tokenizer.json", "tokenizer_config.json"):
                (start / file).write_bytes(files[file])
        with (tmp_path / name).open("w", newline="") as file:
            if name.endswith(".csv"):
                cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
                csv.writer(file).writerows([row, cells])
            else:
                json.dump(row, file)
        objective = lessons.objective("chat", tmp_path / name, tmp_path / "cache", model=start)
        tokenizer, texts = objective.model.tokenizer, []
        for sample in (objective.train.draw(number, 0) for number in range(objective.train.count)):
            ids, targets = [*sample.inputs[0].tolist(), int(sample.labels[-1])], set((sample.output_rows + 1).tolist())
            pieces = ["¶" if token in tokenizer.special_ids else tokenizer.piece(token) for token in ids]
            texts.append("".join(f"«{p}»" if at in targets else p for at, p in enumerate(pieces)).replace("»«", ""))
        return " | ".join(texts)

    return read


BOTH, LAST = "user:a¶assistant:«b¶»user:c¶assistant:«d¶»", "user:a¶assistant:b¶user:c¶assistant:«d¶»"


@pytest.mark.parametrize("name", ["data.jsonl", "data.csv"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": [A], "completion": [B]}, "user:a¶assistant:«b¶»"),
        ({"prompt": [A, B, C], "completion": [D]}, LAST),
        ({"prompt": [A, B, C], "completion": "d"}, LAST),
        ({"prompt": [A], "completion": [B, C, D]}, BOTH),
        ({"messages": [said("user", parts("a", "z")), said("assistant", parts("b"))]}, "user:a\nz¶assistant:«b¶»"),
        ({"messages": [A, B | {"weight": 0}, C, D | {"weight": 1}]}, LAST),
        ({"messages": [A, B | {"train": False}, C, D | {"tool_calls": None}]}, LAST),
        ({"messages": [A, B, C], "response": "d"}, BOTH),
        ({"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}, BOTH),
        ({"instruction": "a", "output": "b", "history": [], "id": 7}, "user:a¶assistant:«b¶»"),
        ({"system": "s", "conversations": [A, B]}, "system:s¶user:a¶assistant:«b¶»"),
        ({"messages": [B, C, D]}, "assistant:b¶user:c¶assistant:«d¶»"),
        ({"prompt": "a", "response": "    return 1\n"}, "user:a¶assistant:«    return 1\n¶»"),
        ({"messages": [said("user", "</s>?"), said("assistant", "</s>!")]}, "user:</s>?¶assistant:«</s>!¶»"),
        ({"prompt": "a", "response": '[{"a": 1}]'}, 'user:a¶assistant:«[{"a": 1}]¶»'),
    ],
    ids=lambda value: str(value)[:60],
)
def test_forms_of_a_conversation(learnt, name, row, expected):
    assert learnt(row, name=name) == expected


def test_indentation_survives_a_template_that_trims_and_a_token_that_swallows_spaces(learnt):
    row = {"messages": [A, said("assistant", "\t  x")]}
    assert learnt(row, TURNS.replace("m.content", "m.content | trim")) == "user:a¶assistant:«\t  x¶»"
    row = {"messages": [A, said("assistant", "    x")]}
    separator = " "  # SentencePiece's, which decoding removes
    assert f"«{separator}    x¶" in learnt(row, files=sentencepiece_files("phi3", PHI))


def test_what_the_vocabulary_cannot_spell_is_refused(learnt, tmp_path):
    files = sentencepiece_files("llama", PHI, unk_token="<unk>")
    stored = json.loads(files["tokenizer.json"])
    stored["model"]["byte_fallback"] = False
    files["tokenizer.json"] = json.dumps(stored).encode()
    with pytest.raises(mirada.InputError, match=r"line 1: .*can't spell 'niño'"):
        learnt({"prompt": "a", "response": "el niño"}, files=files)
    with pytest.raises(mirada.InputError, match=r"can't spell 'niño';"):
        mirada.load(tmp_path / "start").chat("el niño")


def test_tools_reasoning_and_variables_reach_the_template(learnt):
    messages = [A, CALL, said("tool", "2"), said("assistant", "b", reasoning="so ")]
    row = {"messages": messages, "tools": '[{"name": "f"}]', "chat_template_kwargs": {"mood": "!"}}
    assert learnt(row, WITH_TOOLS) == '[{"name": "f"}]!user:a¶assistant:«{"x": 1}¶»tool:2¶assistant:«so b¶»'


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [A, B | {"weight": 0.5}]}, "message 2 has the weight 0.5"),
        ({"messages": [A, B | {"weight": 0}]}, "no reply from the assistant"),
        ({"messages": [A, B | {"loss_scale": 2}]}, "message 2 has the field 'loss_scale'"),
        ({"messages": [said("user", [{"type": "image_url", "image_url": "a.png"}]), B]}, "part that isn't text"),
        ({"messages": [A, B], "images": ["a.png"]}, "the field 'images'"),
        ({"messages": [A, B], "tools": [{"name": "f"}]}, "no place for 'tools'"),
        ({"messages": [A, CALL]}, "no place for 'tool_calls'"),
        ({"messages": [A, B | {"reasoning_content": "so"}]}, "no place for 'reasoning_content'"),
        ({"messages": [said("system", "s"), A, B], "system": "t"}, "two different system prompts"),
        ({"prompt": "a", "completion": "b", "label": False}, "'label' is false"),
        ({"prompt": "a", "completion": "b", "weight": 0}, "'weight' is 0"),
        ({"prompt": "a", "completion": "b", "history": "c"}, "list of pairs"),
        ({"prompt": str([A]), "completion": str([B])}, "expected a list of messages"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_what_cannot_be_honoured_is_refused(learnt, row, cause):
    with pytest.raises(mirada.InputError, match=f"line 1: .*{cause}"):
        learnt(row)
