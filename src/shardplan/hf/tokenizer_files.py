"""Carries a model's tokenizer from its source, through checkpoints, into an export."""

import json
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardplan.errors import InputError
from shardplan.hf import hub

_FOLDER = "tokenizer/"
_FACTS_FILE = "tokenizer_origin.json"


@dataclass(frozen=True)
class TokenizerFiles:
    files: dict[str, bytes] = field(default_factory=dict)
    is_scripts_own: bool = False
    """Whether the script passed it to `save`. Otherwise it came with the pretrained model."""
    lacks_added_tokens: bool = False
    on_hub: tuple[str, str] | None = None
    """A repository and revision to fetch it from, if the cache held none of it."""

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> "TokenizerFiles":
        if not hasattr(tokenizer, "save_pretrained"):
            raise InputError(
                f"tokenizer: a {type(tokenizer).__name__} has no save_pretrained(). Pass a "
                "tokenizer or a processor of transformers."
            )
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer.save_pretrained(scratch)
            return cls(_read(Path(scratch), ("**/*",)), is_scripts_own=True)

    @classmethod
    def of_source(cls, name_or_path: str) -> "TokenizerFiles":
        """The one in a model's folder, or else in the cache of its repository on the hub."""
        folder = Path(name_or_path).expanduser()
        if name_or_path and (folder / "config.json").is_file():
            return cls(_read(folder, hub.TOKENIZER_FILES))
        if cached := hub.cached_folder(name_or_path):
            return cls(_read(cached, hub.TOKENIZER_FILES), on_hub=(name_or_path, cached.name))
        return cls()

    @classmethod
    def of_checkpoint(cls, shards: Path) -> "TokenizerFiles | None":
        if not (shards / _FACTS_FILE).exists():
            return None
        facts = json.loads((shards / _FACTS_FILE).read_bytes())
        return cls(_read(shards / _FOLDER, ("**/*",)), **facts)

    def checkpoint_files(self) -> dict[str, bytes]:
        if not self.files and not self.on_hub:
            return {}
        facts = {key: value for key, value in vars(self).items() if key != "files"}
        files = {_FOLDER + name: data for name, data in self.files.items()}
        return {_FACTS_FILE: json.dumps(facts).encode(), **files}

    def export_files(self, target: Path) -> dict[str, bytes]:
        """The files to write to `target`. A tokenizer that the user has put there stays."""
        files = self.files
        if self.on_hub and not files:
            fetched = hub.download_extras(*self.on_hub, hub.TOKENIZER_FILES)
            files = _read(fetched, hub.TOKENIZER_FILES) if fetched else {}
        if self.is_scripts_own or not files:
            return files
        present = _read(target, hub.TOKENIZER_FILES)
        if any(files.get(name) != data for name, data in present.items()):
            warnings.warn(
                f"{target} holds another tokenizer than the model came with, and keeps it.",
                stacklevel=1,
            )
            return {}
        if self.lacks_added_tokens:
            warnings.warn(
                "The model's embeddings were resized, and the export has the tokenizer that it "
                "came with. If you added tokens, pass yours: shardplan.save(..., tokenizer=...).",
                stacklevel=1,
            )
        return files


def _read(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}
