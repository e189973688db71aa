import dataclasses
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from support import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from d3gen.errors import InputError
from d3gen.models.registry import Architecture
from d3gen.problems.mixture import load_mixture
from d3gen.problems.preview import format_preview
from d3gen.problems.source import DEFAULT_INSTRUCTION, InputSettings
from d3gen.problems.tokenizer import PromptTokenizer, format_user_turn, resolve_special_ids
from d3gen.records import Message, Problem

DEMO = ROOT / "d3gen" / "demo" / "teacher"
QUESTIONS = ["What is 2 + 3?", "Is x<y, or <b>\n\nπ</b> 多少?", "?", "It's 1,000\tor so."]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"  # noqa: E501


def load_family(name):
    return Architecture.from_file(ROOT / "tests" / "golden" / name / "config.json").family


@pytest.fixture(scope="module")
def sdar(tmp_path_factory):
    """Laid out as SDAR's is: no tokenizer.json, its own code on offer, and a mask that is not special."""
    directory = tmp_path_factory.mktemp("sdar")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*QUESTIONS, DEFAULT_INSTRUCTION], trainer)
    tokenizer.model.save(str(directory))
    added = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|MASK|>"]
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "auto_map": {"AutoTokenizer": ["own.Tokenizer", None]},
        "trust_remote_code": True,
        "chat_template": CHATML,
        "added_tokens_decoder": {
            number: {"content": token, "special": token != "<|MASK|>"}
            for number, token in enumerate(added, tokenizer.get_vocab_size())
        },
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    (directory / "config.json").write_text(
        json.dumps({"model_type": "sdar", "auto_map": {"AutoConfig": "own.C"}})
    )
    (directory / "own.py").write_text("raise SystemExit('the checkpoint ran its own code')")
    return PromptTokenizer(directory)


@pytest.fixture(scope="module")
def demo():
    return PromptTokenizer(DEMO)


@pytest.fixture(params=["demo", "sdar"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def create_tokenizer(tmp_path):
    def create_tokenizer(**changes):
        shutil.copy(DEMO / "tokenizer.json", tmp_path)
        config = json.loads((DEMO / "tokenizer_config.json").read_text())
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | changes))
        return PromptTokenizer(tmp_path)

    return create_tokenizer


def test_ids_are_those_of_apply_chat_template_from_any_thread(tokenizer):
    reference = AutoTokenizer.from_pretrained(tokenizer.directory, trust_remote_code=False)
    chats = [[{"role": "user", "content": f"{question} {DEFAULT_INSTRUCTION}"}] for question in QUESTIONS]
    expected = reference.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, [QUESTIONS] * 20)) == [expected] * 20
    assert tokenizer.encode([]) == []


def test_special_token_strings_in_a_question_stay_text(tokenizer):
    controls = tokenizer.hf_tokenizer.added_tokens_decoder
    question = "".join(f"{token.content}{token.content} <{token.content}>" for token in controls.values())
    before, ids, after = tokenizer.encode(["Q", question, "R"])
    assert [token for token in ids if token in controls] == [token for token in before if token in controls]
    assert tokenizer.decode(ids, special=True) == tokenizer.render(question)
    assert [after] == tokenizer.encode(["R"])


@pytest.mark.parametrize(
    ("question", "added"),
    [
        ("What is 1 + 1?", True),
        (r"Which digit goes in the box: $3\boxed{}5 = 345$?", True),
        (r"Give the answer in cm. Here $\boxed{N}$ means $N + 1$.", True),
        (f"What is 1 + 1? {DEFAULT_INSTRUCTION}", False),
        (r"What is 1 + 1? Let's think step by step and output the final answer within \boxed{}.", False),
        (r"Use \boxed{} for your final answer. What is 1 + 1?", False),
    ],
)
def test_box_instruction_is_given_once(question, added):
    assert format_user_turn(question, DEFAULT_INSTRUCTION) == (
        f"{question} {DEFAULT_INSTRUCTION}" if added else question
    )


def test_custom_and_empty_instruction():
    assert format_user_turn("Q", "") == "Q"
    assert format_user_turn(r"Answer in \boxed{}.", "Be brief.") == r"Answer in \boxed{}. Be brief."


def test_digest_depends_on_the_template_and_not_on_serialization(demo, tmp_path, create_tokenizer):
    demo.hf_tokenizer.save_pretrained(tmp_path / "saved")
    assert (
        PromptTokenizer(tmp_path / "saved").compute_digest()
        == demo.compute_digest()
        != create_tokenizer(chat_template=CHATML).compute_digest()
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "fails on .user."),
        ("{{ messages | tojson }}", "once, unchanged"),
    ],
)
def test_unusable_template_raises(create_tokenizer, template, message):
    with pytest.raises(InputError, match=message):
        create_tokenizer(chat_template=template)


def test_directory_without_a_tokenizer_raises(tmp_path):
    with pytest.raises(InputError, match="has no tokenizer"):
        PromptTokenizer(tmp_path)


def test_encoding_does_not_import_torch(sdar):
    script = (
        "import sys; from d3gen.problems.tokenizer import PromptTokenizer\n"
        "for path in sys.argv[1:]: assert PromptTokenizer(path).encode(['Q'])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, DEMO, sdar.directory], check=True)


def test_special_ids_come_from_the_settings_else_the_tokenizer(demo, sdar):
    mask, stops = resolve_special_ids(demo, load_family("llada2"), None, None, 5000)
    assert demo.decode([mask, *sorted(stops)], special=True) == "<|mask|><|endoftext|><|role_end|>"
    mask, stops = resolve_special_ids(sdar, load_family("sdar"), None, None, 5000)
    assert sdar.decode([mask, *sorted(stops)], special=True) == "<|MASK|><|endoftext|><|im_end|>"
    assert resolve_special_ids(demo, load_family("llada2"), 0, [1], 5000) == (0, [1])


def test_special_ids_must_fit_the_model(demo, sdar):
    llada2 = load_family("llada2")
    released = llada2.tokens.released_vocab_size
    for tokenizer, mask, stops, vocab_size, message in [
        (demo, None, None, released, "has the mask at .* 156895"),
        (demo, 5, None, released, "stops at .*156892"),
        (sdar, None, None, 5000, "no mask token"),
        (demo, 5000, None, 5000, "outside the model's vocabulary"),
        (demo, 1, [1], 5000, "both the mask and a stop"),
        (demo, 1, [2], 100, "the model only 100"),
    ]:
        with pytest.raises(InputError, match=message):
            resolve_special_ids(tokenizer, llada2, mask, stops, vocab_size)
    mask, stops = resolve_special_ids(demo, llada2, None, None, 5000)
    agreeing = dataclasses.replace(llada2.tokens, released_mask_id=mask, released_stop_ids=tuple(stops[:1]))
    assert resolve_special_ids(demo, dataclasses.replace(llada2, tokens=agreeing), None, None, released) == (
        mask,
        stops,
    )


def test_preview_shows_columns_skips_lengths_and_the_first_prompt(demo, tmp_path, monkeypatch):
    monkeypatch.setattr("d3gen.problems.preview.LENGTH_SAMPLE_SIZE", 2)
    long = "1 " * 300
    (tmp_path / "p.csv").write_text(f"Problem,gold\nRed \x1b[31m?,1\n{long},2\nNo gold,\nQ,3\nR,4\n")
    text = format_preview(
        load_mixture(InputSettings(data=str(tmp_path / "p.csv"), skip_bad_rows=True)), demo, max_model_len=200
    )
    assert "Question column  Problem\nAnswer column    gold\n" in text
    assert "p.csv, line 4: no ground truth" in text
    assert f"max {len(demo.encode([long])[0])};" in text
    assert "Too long         at least 1," in text
    assert text.endswith(demo.render("Red \\x1b[31m?"))


def test_history_has_the_ids_of_apply_chat_template_and_its_special_tokens_stay_text(tokenizer):
    history = (Message("system", "Be brief."), Message("user", "1 + 1?"), Message("assistant", "2"))
    problem = Problem(0, "0", "2 + 3?", "5", history=history, omit_instruction=True)
    turns = [*msgspec.to_builtins(history), {"role": "user", "content": "2 + 3?"}]
    [ids] = tokenizer.encode([problem])
    assert ids == tokenizer.hf_tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    with_special_token = msgspec.structs.replace(problem, history=(Message("system", "<|endoftext|>"),))
    assert tokenizer.tokenize(["<|endoftext|>"])[0][0] not in tokenizer.encode([with_special_token])[0]
    assert "<|endoftext|>" in tokenizer.render(with_special_token)


def test_template_that_drops_the_system_turn_raises(create_tokenizer):
    problem = Problem(0, "0", "Q", "5", history=(Message("system", "S"),))
    with pytest.raises(InputError, match="drops the system turn"):
        create_tokenizer(chat_template="{{ messages[-1].content }}").check_roles([problem])


def test_dream_tokenizer_class_loads_as_qwen2(sdar, tmp_path):
    config_path = shutil.copytree(sdar.directory, tmp_path / "dream") / "tokenizer_config.json"
    config_path.write_text(config_path.read_text().replace("Qwen2Tokenizer", "DreamTokenizer"))
    assert PromptTokenizer(config_path.parent).encode(QUESTIONS) == sdar.encode(QUESTIONS)
