"""Load a CLIP image encoder into ONNX Runtime, exporting it on first use."""

import hashlib
import logging
from contextlib import closing
from pathlib import Path

import onnxruntime

from hsgdet.model import clip
from hsgdet.model.clip.files import ClipSize, describe_clip_files
from hsgdet.model.runtime.devices import count_cpu_cores
from hsgdet.model.runtime.export_cache import open_cached_export
from hsgdet.model.runtime.onnx_runtime import select_providers
from hsgdet.service.child_process import ChildProcess
from hsgdet.service.settings import Settings

EXPORTER_FACTORY = "hsgdet.model.clip.export:ImageEncoderExporter"
_MAX_THREADS = 4
log = logging.getLogger(__name__)


def load_clip_session(settings: Settings, size: ClipSize) -> onnxruntime.InferenceSession:
    """The session maps `pixels`, (n, 224, 224, 3) uint8 crops, to unit-length embeddings.

    Raises:
        ModelError: CLIP's files are missing or corrupt.
        ChildProcessError: the exporter crashed.
    """
    providers = select_providers(settings.device)
    is_quantized = providers == ["CPUExecutionProvider"]  # CUDA lacks the int8 operators

    def export_encoder(path: Path) -> None:
        log.info("exporting %s CLIP to ONNX", size)
        # FAISS and PyTorch each bundle an OpenMP runtime, and loading both can abort a process.
        with closing(ChildProcess("CLIP export", EXPORTER_FACTORY)) as exporter:
            exporter.call("export", str(path), size, is_quantized)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads or min(count_cpu_cores(), _MAX_THREADS)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    key = _compute_export_key(size, is_quantized)
    with open_cached_export(key, export_encoder, settings.cache_dir) as path:
        session = onnxruntime.InferenceSession(path, options, providers=providers)
    log.info("%s CLIP runs on %s", size, session.get_providers()[0])
    return session


def _compute_export_key(size: ClipSize, is_quantized: bool) -> str:
    digest = hashlib.sha256(f"{describe_clip_files(size)} {is_quantized}".encode())
    for name in ("encoder.py", "export.py", "quantization.py"):
        digest.update(Path(clip.__file__).with_name(name).read_bytes())
    return f"clip-{digest.hexdigest()[:24]}"
