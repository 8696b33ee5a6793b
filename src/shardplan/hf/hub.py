"""Fetches weights, and the small files that go with them, from the Hugging Face hub."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shardplan.errors import InputError

SETTINGS_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "bpe.codes", "tekken.json", "*.model", "*.spm"),
    *("*.tiktoken", "added_tokens.json", "special_tokens_map.json", "tokenization_*.py"),
    *("chat_template.*", "additional_chat_templates/*", "*processor_config.json"),
)
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model*-of-*.safetensors")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_id(weights: str) -> bool:
    return not Path(weights).expanduser().exists() and bool(_HUB_ID.fullmatch(weights))


def latest_revision(repository: str) -> str:
    """The commit that the repository's main branch is at, or was at when last reached."""
    try:
        return _snapshot(repository, None, ["config.json"]).name
    except InputError:
        # A machine that is offline may have cached the weights and no config.
        with suppress(InputError):
            return _snapshot(repository, None, _WEIGHT_FILES, local_files_only=True).name
        raise


def download(repository: str, revision: str) -> Path:
    folder = _snapshot(repository, revision, _WEIGHT_FILES)
    download_extras(repository, revision, [*SETTINGS_FILES, *TOKENIZER_FILES])
    return folder


def downloaded(repository: str, revision: str) -> Path:
    """The folder that `download` gave another process. The hub is asked only if it is not here."""
    try:
        return _snapshot(repository, revision, _WEIGHT_FILES, local_files_only=True)
    except InputError:
        return download(repository, revision)


def download_extras(repository: str, revision: str, patterns: Sequence[str]) -> Path | None:
    """For files that training can do without."""
    try:
        return _snapshot(repository, revision, patterns)
    except InputError:
        warnings.warn(
            f"The hub did not supply the tokenizer and settings of {repository}, so an export may "
            "lack them.",
            stacklevel=1,
        )
        return None


def cached_folder(repository: str) -> Path | None:
    """Where the config of a model on the hub was cached, if it was."""
    if not is_hub_id(repository):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, "config.json")
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _snapshot(
    repository: str, revision: str | None, patterns: Sequence[str], local_files_only: bool = False
) -> Path:
    try:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=list(patterns),
            local_files_only=local_files_only,
        )
    except Exception as error:
        raise InputError(
            f"weights: {repository} is no file or folder, and the Hugging Face hub did not supply "
            f"it ({' '.join(str(error).split())[:300]})."
        ) from None
    return Path(folder)
