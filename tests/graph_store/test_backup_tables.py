import pkgutil
import subprocess
import sys
from importlib import import_module

from hsgdet import graph_store
from hsgdet.graph_store.tables import metadata

SCRIPT = "from hsgdet.graph_store.backup import CONTENT_TABLES; print(*CONTENT_TABLES)"


def test_backup_copies_the_tables_of_every_module():
    """In a new process, since here other imports have already registered the tables."""
    for module in pkgutil.walk_packages(graph_store.__path__, "hsgdet.graph_store."):
        import_module(module.name)
    copied = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    uncopied = {"store", "buffer", "worker_status", "webhook_cursor", "webhook_events"}
    assert metadata.tables.keys() - copied == uncopied
