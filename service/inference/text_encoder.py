"""CLIP's embedding of a name, for a process that must stay free of PyTorch."""

import logging

from hsgdet.model.arrays import FloatArray
from hsgdet.model.errors import ModelError
from hsgdet.model.lexicon.lexicon import Lexicon
from hsgdet.service.child_process import ChildProcess
from hsgdet.service.idle_child_process import IdleChildProcess

_text_encoder = IdleChildProcess(
    ChildProcess("CLIP", "hsgdet.model.clip.name_encoder:NameEncoder"), idle_timeout_seconds=60
)
log = logging.getLogger(__name__)


def embed_name(lexicon: Lexicon, name: str) -> FloatArray:
    """Return the uncentred CLIP text embedding of `name`. Raises ModelError."""
    if (row := lexicon.word_indices.get(name.casefold())) is not None:
        return lexicon.text_embeddings[row]
    try:
        return _text_encoder.call("embed_name", name)
    except (ChildProcessError, ModelError) as error:
        # The cause can name the server's files, and this message goes to the client.
        message = "CLIP cannot be loaded to embed this name; see HSGDET_CLIP_DIR"
        log.warning("%s: %s", message, error)
        raise ModelError(message) from error
