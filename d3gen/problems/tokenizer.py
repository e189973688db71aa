"""Encodes prompts with the checkpoint's chat template, and resolves the mask and stop token ids."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from d3gen.errors import InputError
from d3gen.models.config import ModelFamily
from d3gen.models.locate import locate_model
from d3gen.problems.source import DEFAULT_INSTRUCTION
from d3gen.records import Attempt, Message, Problem

_VENDOR_CLASSES = {"DreamTokenizer": "Qwen2Tokenizer"}  # checkpoint code with a built-in equivalent
_PLACEHOLDER = 'A "question"\nwith $x < \\pi$.'  # a template that escapes or reflows text would change this
_SPLIT_MARKER = secrets.token_hex(16)  # passes through any chat template, and occurs in no question
_PROBE = "  It's 12345.678 \\frac{x}{y}\t\r\n\nCaf\u00e9 cafe\u0301 \ufb01 \u7b54\u6848  "
# A box alone is no instruction: problems also draw one for a blank to fill in.
_ANSWER_WORD = r"(?i:answer|result|response|答案)"
_ASKS_FOR_BOX = re.compile(rf"{_ANSWER_WORD}[^.?]{{0,80}}\\boxed|\\boxed[^.?]{{0,40}}{_ANSWER_WORD}")


def format_user_turn(question: str, instruction: str) -> str:
    """The question, and the instruction unless the question already gives it."""
    question, instruction = question.strip(), instruction.strip()
    is_redundant = instruction in question or (
        "\\boxed" in question and "\\boxed" in instruction and _ASKS_FOR_BOX.search(question)
    )
    return question if is_redundant else f"{question} {instruction}"


def build_messages(problem: Problem | Attempt | str, instruction: str) -> list[Message]:
    """The turns of the prompt of a problem, of a stored attempt or of a bare question."""
    if isinstance(problem, str):
        return [Message("user", format_user_turn(problem, instruction))]
    content = format_user_turn(problem.question, "" if problem.omit_instruction else instruction)
    return [*(problem.history or ()), Message("user", content)]


def build_prompt_text(problem: Problem | Attempt, instruction: str) -> str:
    """The system turn and the last user turn: the text that says what is asked, and in which format."""
    *history, last = build_messages(problem, instruction)
    return "\n".join([*(message.content for message in history if message.role == "system"), last.content])


def load_tokenizer(directory: Path) -> Any:
    """The transformers tokenizer class that the directory names, never the checkpoint's own code.

    AutoTokenizer makes the same choice, but imports torch and every model's config to do so.
    """
    import transformers

    generic = transformers.PreTrainedTokenizerFast
    if not any((directory / name).exists() for name in ("tokenizer.json", "merges.txt")):
        raise InputError(
            f"{directory} has no tokenizer: it needs tokenizer.json, or vocab.json and merges.txt"
        )
    try:
        config = msgspec.json.decode((directory / "tokenizer_config.json").read_bytes())
        class_name = str(config.get("tokenizer_class")).removesuffix("Fast")
        tokenizer_class = getattr(transformers, _VENDOR_CLASSES.get(class_name, class_name), generic)
        tokenizer_class = tokenizer_class if issubclass(tokenizer_class, generic) else generic
        return tokenizer_class.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"cannot load the tokenizer in {directory}: {error}") from error


class PromptTokenizer:
    """Renders, encodes and decodes. It changes no state after loading, so threads may share it."""

    def __init__(self, directory: Path | str, instruction: str = DEFAULT_INSTRUCTION) -> None:
        self.directory = Path(directory)
        self.instruction = instruction
        self.hf_tokenizer = load_tokenizer(self.directory)
        if not self.hf_tokenizer.chat_template:
            raise InputError(
                f"the tokenizer in {directory} has no chat template; add its chat_template.jinja"
            )
        if (text := self._apply_template([Message("user", _PLACEHOLDER)])).count(_PLACEHOLDER) != 1:
            raise InputError(f"the chat template in {directory} must write the user's text once, unchanged")
        self._prefix, self._suffix = text.split(_PLACEHOLDER)  # around a single user turn
        self._backend = self.hf_tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # Not every control token is flagged as special: SDAR's mask is not.
        controls = [
            re.escape(token.content)
            for token in self._backend.get_added_tokens_decoder().values()
            if token.special or re.fullmatch("<.+>", token.content)
        ]
        self._control_token = re.compile(f"(?={'|'.join(controls) or '(?!)'})(.)", re.DOTALL)

    def compute_digest(self) -> str:
        """Hash the vocabulary, the chat template and the encoding of a sample of the vocabulary's text.

        Runs store it, so it must not depend on how a release of the tokenizers library writes its files.
        """
        vocabulary = self._backend.get_vocab()
        sample = range(0, len(vocabulary), len(vocabulary) // 4096 + 1)
        content = [vocabulary, self._prefix, self._suffix, self.tokenize([_PROBE, self.decode(sample)])]
        return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()

    def render(self, problem: Problem | str) -> str:
        return "".join(self._split_prompt(problem))

    def check_roles(self, problems: Iterable[Problem]) -> None:
        """Raise if the chat template rejects or drops a turn of some problem."""
        for roles in {tuple(message.role for message in problem.history) for problem in problems} - {()}:
            messages = [
                Message(role, f"{_SPLIT_MARKER}{index}.") for index, role in enumerate((*roles, "user"))
            ]
            text = self._apply_template(messages)
            if dropped := [message.role for message in messages if message.content not in text]:
                raise InputError(
                    f"the chat template in {self.directory} drops the {dropped[0]} turn of a prompt; "
                    "move that text into the question"
                )

    def encode(self, problems: Sequence[Problem | str]) -> list[list[int]]:
        prompts = [self._split_prompt(problem) for problem in problems]
        ids = iter(self.tokenize(list(chain.from_iterable(prompts))))
        return [list(chain.from_iterable(islice(ids, len(pieces)))) for pieces in prompts]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=not special)

    def decode_losslessly(self, sequences: list[list[int]]) -> list[str | None]:
        """For each sequence, the text that encodes to exactly its ids, or None if decoding loses them."""
        texts = self._backend.decode_batch(sequences, skip_special_tokens=False)
        round_trips = zip(sequences, texts, self.tokenize(texts), strict=True)
        return [text if encoded_ids == ids else None for ids, text, encoded_ids in round_trips]

    def contains_control_token(self, problem: Problem | Attempt | str) -> bool:
        """If so, tokenizing the rendered prompt gives other ids than `encode` does."""
        return len(self._split_prompt(problem)) > 1

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Encode raw text: no template is added, and special token strings become special tokens."""
        return [output.ids for output in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _split_prompt(self, problem: Problem | Attempt | str) -> list[str]:
        """The prompt, split inside each control token in its turns, so that none can match."""
        messages = [
            Message(message.role, self._control_token.sub(rf"\g<1>{_SPLIT_MARKER}", message.content))
            for message in build_messages(problem, self.instruction)
        ]
        if len(messages) == 1:
            return (self._prefix + messages[0].content + self._suffix).split(_SPLIT_MARKER)
        return self._apply_template(messages).split(_SPLIT_MARKER)

    def _apply_template(self, messages: list[Message]) -> str:
        turns = msgspec.to_builtins(messages)
        try:
            return self.hf_tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template can raise anything
            roles = ", ".join(message.role for message in messages)
            raise InputError(f"the chat template in {self.directory} fails on [{roles}]: {error}") from error


def load_recorded_tokenizer(model: str, digest: str) -> PromptTokenizer:
    """The tokenizer that a run recorded. Any other would decode the run's ids to wrong text."""
    tokenizer = PromptTokenizer(locate_model(model, weights=False))
    if tokenizer.compute_digest() != digest:
        raise InputError(f"the tokenizer in {tokenizer.directory} is not the one that the run used")
    return tokenizer


def resolve_special_ids(
    tokenizer: PromptTokenizer,
    family: ModelFamily,
    mask_id: int | None,
    eos_ids: Sequence[int] | None,
    vocab_size: int,
) -> tuple[int, list[int]]:
    """The settings' ids, else the tokenizer's.

    A model with the released vocabulary must get the released ids: a related model's tokenizer loads
    without complaint and numbers them differently, and decoding with a wrong mask fails silently.
    """
    tokens, hf_tokenizer = family.tokens, tokenizer.hf_tokenizer
    backend, subject = hf_tokenizer.backend_tokenizer, f"the tokenizer in {tokenizer.directory}"
    is_released = vocab_size == tokens.released_vocab_size

    def lookup_ids(*token_strings: str | None) -> list[int]:
        token_ids = dict.fromkeys(map(backend.token_to_id, filter(None, token_strings)))
        return [token_id for token_id in token_ids if token_id is not None]

    def create_error(message: str, flag: str) -> InputError:
        return InputError(f"{subject} {message}; use the checkpoint's own tokenizer, or give {flag}")

    if mask_id is None:
        if not (mask_ids := lookup_ids(*tokens.mask_tokens, hf_tokenizer.mask_token)):
            raise create_error(f"has no mask token ({' or '.join(tokens.mask_tokens)})", "--mask-id")
        mask_id = tokens.released_mask_id if is_released else mask_ids[0]
        if mask_id not in mask_ids:
            raise create_error(f"has the mask at {mask_ids[0]}, and {family.name} at {mask_id}", "--mask-id")
    if not eos_ids:
        if not (eos_ids := lookup_ids(*tokens.stop_tokens, hf_tokenizer.eos_token)):
            raise create_error(f"has no stop token ({' or '.join(tokens.stop_tokens)})", "--eos-ids")
        if is_released and not set(expected := list(tokens.released_stop_ids)) <= set(eos_ids):
            raise create_error(f"stops at {eos_ids}, and {family.name} at {expected}", "--eos-ids")

    for token_id in (mask_id, *eos_ids):
        if not 0 <= token_id < vocab_size:
            raise InputError(
                f"the special token {token_id} is outside the model's vocabulary of {vocab_size}"
            )
    if mask_id in eos_ids:
        raise InputError(f"token {mask_id} cannot be both the mask and a stop token")
    if (size := backend.get_vocab_size()) > vocab_size:
        raise InputError(f"{subject} has {size} tokens, and the model only {vocab_size}")
    return mask_id, list(eos_ids)
