from tests.service.catalog.conftest import catalog, embedded_catalog  # noqa: F401
