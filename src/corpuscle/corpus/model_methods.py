"""The `Corpus` method that downloads models for an offline machine. See docs/deployment.md."""

import os
from typing import TYPE_CHECKING

from corpuscle.schemas.settings import Settings

if TYPE_CHECKING:
    from corpuscle.maintenance.results import ModelListing
    from corpuscle.storage.object_store import ObjectStore


class ModelMethods:
    settings: Settings
    store: ObjectStore

    def models(
        self, folder: str | os.PathLike[str] | None = None, *, check: bool = False, chat: bool = True
    ) -> ModelListing:
        """Download every model that the settings and the corpus need, into this machine's caches or `folder`.

        With `check`, nothing is downloaded. An unavailable model is an item with the state "missing", and `ok` is then
        false.
        """
        from corpuscle.maintenance.model_downloads import download_models
        from corpuscle.storage import snapshots

        return download_models(self.settings, snapshots.find_latest_snapshot(self.store), folder, check, chat)
