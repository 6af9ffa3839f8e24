"""The `hsgdet` command."""

import atexit
import gc
import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer
from pydantic import ValidationError

from hsgdet.graph_store.errors import TRANSIENT_STORE_ERRORS, DatabaseError, StoreError
from hsgdet.graph_store.vocabulary.store import UnknownVersionError
from hsgdet.graph_store.vocabulary.tree import EditError
from hsgdet.model.data.images import DataError
from hsgdet.model.errors import ModelError
from hsgdet.model.imagery.errors import ImageError
from hsgdet.model.runtime.interface import DeviceError
from hsgdet.service.cli.commands import (
    backup,
    calibrate,
    corpus,
    detect,
    doctor,
    evaluate,
    inspect,
    lexicon,
    serve,
    train,
    vocabulary,
    worker,
)
from hsgdet.service.cli.terminal import escape_unprintable

_USER_ERRORS = (
    DataError, DeviceError, EditError, ImageError, ModelError, OSError, StoreError,
    UnknownVersionError,
)  # fmt: skip

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("serve")(serve.run_server)
app.command("worker")(worker.start_worker)
app.command("detect")(detect.detect_objects)
app.command("inspect")(inspect.inspect_image)
app.add_typer(vocabulary.app, name="vocabulary")
app.command("backup")(backup.backup_store)
app.command("restore")(backup.restore_store)
app.command("doctor")(doctor.run_doctor)
app.command("corpus")(corpus.build_corpus)
app.command("train")(train.run_training)
app.command("calibrate")(calibrate.calibrate_model)
app.command("eval")(evaluate.run_evaluation)
app.command("lexicon")(lexicon.generate_lexicon)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"hsgdet {version('hsgdet')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    show_version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Detect objects in aerial imagery, and discover and name new classes."""


def main() -> None:
    # Traversing the imported modules' objects takes 0.1 s a collection, and 0.3 s at exit.
    gc.freeze()
    atexit.register(gc.freeze)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("hsgdet").setLevel(logging.INFO)
    try:
        app(prog_name="hsgdet")
    except ValidationError as error:
        problems = (" ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors())
        sys.exit(f"hsgdet: invalid setting: {'; '.join(problems)}")
    except _USER_ERRORS as error:
        sys.exit(f"hsgdet: {escape_unprintable(str(error))}")
    except (*TRANSIENT_STORE_ERRORS, DatabaseError) as error:
        sys.exit(f"hsgdet: cannot use the store: {error}")
