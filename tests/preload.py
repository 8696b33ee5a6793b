"""What the ranks' fork server imports once, so that a new rank starts at once."""

import contextlib

import harness  # noqa: F401
from zoo import zoo_source

# A first trace pulls in most of transformers and of torch's symbolic shapes.
with contextlib.suppress(Exception):
    source = zoo_source("llama")
    source.trace(source.build_meta())
