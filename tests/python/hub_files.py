"""Files from the Hugging Face hub, for tests that are skipped if it cannot be reached."""

import pytest


def download(repository, *names):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return [hf_hub_download(repository, name) for name in names]
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{repository} is not cached, and the hub cannot be reached: {error}")
