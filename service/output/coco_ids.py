"""The image and category ids of a COCO ground-truth file."""

from collections import defaultdict
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ValidationError

from hsgdet.graph_store.vocabulary.adoption import normalize_name
from hsgdet.service.schemas import Detection

CocoId = int | str


class _Image(BaseModel):
    id: CocoId
    file_name: str


class _Category(BaseModel):
    id: CocoId
    name: str


class _GroundTruth(BaseModel):
    images: list[_Image]
    categories: list[_Category]


class CocoIds:
    def __init__(self, path: Path) -> None:
        """Raises ValueError if `path` is not a COCO file."""
        try:
            ground_truth = _GroundTruth.model_validate_json(path.read_text("utf-8-sig"))
        except ValidationError as error:
            [first, *_] = error.errors()
            location = ".".join(map(str, first["loc"])) or "its content"
            raise ValueError(f"{path} is not a COCO file: {location}: {first['msg']}") from error
        self._categories = {normalize_name(c.name): c for c in ground_truth.categories}
        self._images_by_stem = defaultdict(list)
        for image in ground_truth.images:
            self._images_by_stem[_split_path(image.file_name)[0]].append(image)

    def find_image_id(self, filename: str | None) -> CocoId | None:
        """Match the stem, then the most parent directories, then the extension. None on a tie."""
        stem, directories, extension = _split_path(filename or "")
        ids_by_rank = defaultdict(list)
        for image in self._images_by_stem.get(stem, ()):
            _, other_directories, other_extension = _split_path(image.file_name)
            shared_count = sum(takewhile(bool, map(eq, directories, other_directories)))
            ids_by_rank[shared_count, extension == other_extension].append(image.id)
        best_ids = ids_by_rank[max(ids_by_rank)] if ids_by_rank else []
        return best_ids[0] if len(best_ids) == 1 else None

    def find_category_id(self, detection: Detection) -> CocoId | None:
        """Match the most specific of the detection's subclass, label and ancestors."""
        ancestors = [] if detection.status == "unknown" else detection.path[::-1]
        for name in (detection.subclass, detection.label, *ancestors):
            if name and (category := self._categories.get(normalize_name(name))):
                return category.id
        return None

    def list_unmatched_categories(self, class_names: list[str]) -> list[str]:
        known = set(map(normalize_name, class_names))
        return [category.name for key, category in self._categories.items() if key not in known]


def _split_path(filename: str) -> tuple[str, tuple[str, ...], str]:
    """Return the stem, the directories from the innermost, and the extension."""
    path = PurePosixPath(filename.replace("\\", "/"))
    return path.stem, path.parent.parts[::-1], path.suffix.lower()
