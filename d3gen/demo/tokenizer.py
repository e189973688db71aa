"""The embedded teacher's tokenizer: byte-level BPE, with LLaDA2's special tokens and prompt format."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from d3gen.utils.atomic_io import write_json

MASK, END_OF_TEXT, ROLE_END = "<|mask|>", "<|endoftext|>", "<|role_end|>"
SPECIAL_TOKENS = (END_OF_TEXT, MASK, ROLE_END, "<role>", "</role>")
SYSTEM_TEXT = "detailed thinking off"
CHAT_TEMPLATE = (
    "<role>SYSTEM</role>"
    "{% if messages[0]['role'] == 'system' %}{{ messages[0]['content'] + '\\n' }}{% endif %}"
    f"{SYSTEM_TEXT}{ROLE_END}"
    "{% for message in messages if message['role'] != 'system' %}"
    "<role>{{ 'HUMAN' if message['role'] == 'user' else 'ASSISTANT' }}</role>"
    f"{{{{ message['content'] }}}}{ROLE_END}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<role>ASSISTANT</role>{% endif %}"
)
# A digit stands alone. A word takes the space before it, and the one after it if a number follows.
_PRE_TOKEN_PATTERN = r"\p{N}| ?\\?\p{L}+(?: (?=\p{N})|\{)?"


def write_tokenizer(output_directory: Path, texts: Iterable[str], instruction: str) -> None:
    """Learn every merge that `texts` offer. The text that all prompts share becomes a token a phrase."""
    phrases = [SYSTEM_TEXT, f" {instruction}"]
    pattern = Regex("|".join([*map(re.escape, phrases), _PRE_TOKEN_PATTERN]))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(pattern, behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*texts, *phrases, "SYSTEM", "HUMAN", "ASSISTANT"], trainer)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(output_directory / "tokenizer.json"))
    write_json(
        output_directory / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": END_OF_TEXT,
            "pad_token": END_OF_TEXT,
            "mask_token": MASK,
            "clean_up_tokenization_spaces": False,
            "chat_template": CHAT_TEMPLATE,
        },
    )
