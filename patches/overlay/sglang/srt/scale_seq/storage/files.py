"""The stored format: a file for each page and rank.

Its name is PAGE_MODEL_scale-seq-v1_RANK_RANKS.bin. PAGE is the digest of the tokens up to the
page's end and of their key, and MODEL is from `identity.py`. It holds the page as the host pool
does, and then a CRC-32 of the name and the page.
"""

from __future__ import annotations

import dataclasses
import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from sglang.srt.environ import envs
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig
from sglang.srt.scale_seq.errors import Refused

logger = logging.getLogger(__name__)

FORMAT = "scale-seq-v1"
_CRC_BYTES = 4


class PageFiles(HiCacheFile):
    """sglang's threads call it. Its limits on size cover the pages of every model in the folder."""

    # None while the caches may hold KV of other weights. Then nothing is read or written.
    model_digest: Callable[[], str | None] = staticmethod(lambda: None)

    def __init__(self, config: HiCacheStorageConfig) -> None:
        try:
            if folder := envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.get():
                Path(folder).mkdir(parents=True, exist_ok=True)  # replicas would race to make it
            super().__init__(dataclasses.replace(config, model_name=FORMAT))
            Path(self.file_path).mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self.file_path).close()
        except OSError as error:
            raise Refused(
                f"the folder for stored pages cannot be written ({error}); name another in "
                "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR."
            ) from None

    def exists(self, key: str) -> bool:
        return self.model_digest() is not None and super().exists(key)

    def get(self, key: str, target_location: torch.Tensor, *_: Any) -> torch.Tensor | None:
        name = self._get_suffixed_key(key)
        if not self.exists(key):
            return None
        stored = torch.empty(target_location.nbytes + _CRC_BYTES, dtype=torch.uint8, device="cpu")
        page, crc = stored.split([target_location.nbytes, _CRC_BYTES])
        with suppress(OSError):  # 0.5.17 raises it for a short file, which would end its thread
            if super().get(key, stored) is not None and torch.equal(crc, _crc(name, page)):
                return target_location.copy_(page.view(target_location.dtype))
        self._discard(name)
        return None

    def set(self, key: str, value: torch.Tensor, *_: Any) -> bool:
        name = self._get_suffixed_key(key)
        if self.model_digest() is None:
            return True
        page = value.contiguous().view(torch.uint8)
        return bool(super().set(key, torch.cat([page, _crc(name, page)])))

    def clear(self) -> bool:
        """sglang would delete every file in the folder, whosever it is."""
        for file in Path(self.file_path).glob(f"*{self.config_suffix}.bin"):
            self._forget(file.stem)
        return True

    def _get_suffixed_key(self, key: str) -> str:
        return f"{key}_{self.model_digest()}{self.config_suffix}"

    def _discard(self, name: str) -> None:
        """sglang never writes over a file, so this page could not be stored again."""
        logger.warning("Hidden Decoding: the stored page %s.bin is damaged; dropping it.", name)
        self._forget(name)

    def _forget(self, name: str) -> None:
        with suppress(OSError):
            Path(self.file_path, f"{name}.bin").unlink()
        self._evictor.abort(name)
        if self.metadata_cache is not None:
            self.metadata_cache.remove(name)


def create(_: Callable[[], Any], factory: type, name: str, config: HiCacheStorageConfig) -> Any:
    """Only `file` gets past the start."""
    return PageFiles(config)


def _crc(name: str, page: torch.Tensor) -> torch.Tensor:
    crc = zlib.crc32(page.numpy().data, zlib.crc32(name.encode()))
    return torch.tensor(list(crc.to_bytes(_CRC_BYTES, "little")), dtype=torch.uint8, device="cpu")
