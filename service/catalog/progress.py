"""The catalog's figures in `GET /stats`."""

from hsgdet.graph_store.catalog.reader import open_catalog_reader
from hsgdet.graph_store.database import Database
from hsgdet.graph_store.vocabulary.snapshot import Vocabulary
from hsgdet.model.artifact import ModelFiles
from hsgdet.service.catalog.relabelling import Relabeller
from hsgdet.service.monitoring.stats import CatalogStats
from hsgdet.service.settings import Settings


def read_catalog_stats(
    database: Database, vocabulary: Vocabulary, files: ModelFiles, settings: Settings
) -> CatalogStats:
    with open_catalog_reader(database) as reader:
        collections = reader.read_collections()
    return CatalogStats(
        collections=len(collections),
        detections=sum(collection.prediction_count for collection in collections),
        relabelling_pending=Relabeller(database, vocabulary, files, settings).count_pending(),
    )
