"""Tests that load a model from the Hugging Face Hub are skipped where it cannot be reached."""

from functools import cache

import pytest


def needs_hub(source):
    return ".pretrained(" in source


@cache
def _why_unreachable():
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:  # Unlike a download, this is tried once, and is not answered from the cache.
        get_hf_file_metadata(hf_hub_url("distilbert/distilgpt2", "config.json"), timeout=10)
    except Exception as error:  # Its HTTP client's errors differ from one version to the next.
        return f"The hub cannot be reached: {error!r}"
    return None


def require_hub():
    if reason := _why_unreachable():
        pytest.skip(reason)
